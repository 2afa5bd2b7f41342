"""Events in recordings and spots in images, against what was planted."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import planted, random_atoms, recovery
from scipy import signal
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV

import sklearn_csc as csc
from sklearn_csc import ConvSparseCoder

BUMP = np.hanning(25)
WAVE = BUMP * np.cos(0.8 * np.arange(-12, 13))
T = np.arange(20_000)
TIMES = T[200::400]


def train(times, waveform=BUMP, heights=1.0, length=20_000):
    impulses = np.zeros(length)
    impulses[times] = heights
    return np.convolve(impulses, waveform, "same")


@pytest.fixture
def pulses(rng):
    return train(TIMES) + rng.normal(0, 0.02, len(T))


def search(x, *sizes, **options):
    coder = ConvSparseCoder(*sizes, random_state=0, **options).fit([x])
    return coder, coder.find_events([x])


def assert_found(events, times, atol=1):
    assert_allclose(events.position[:, 0], np.sort(times), atol=atol)


def pink(rng, n):
    return np.fft.irfft(np.fft.rfft(rng.standard_normal(n)) / np.arange(1, n // 2 + 2) ** 0.5)


def heartbeats(rng, period=290):
    """Beats with a slow wave after each, one in six of another shape; their times and kinds."""
    times = np.cumsum(rng.normal(period, 12, 65)).astype(int)
    t, is_odd = np.arange(-150, 151), np.arange(len(times)) % 6 == 4
    usual = np.exp(-(t**2) / 18) + 0.45 * np.exp(-((t - 95) ** 2) / 400)
    odd = -1.2 * np.exp(-(t**2) / 90) + 0.5 * np.exp(-((t - 22) ** 2) / 90)
    x = train(times[~is_odd], usual) + train(times[is_odd], odd)
    return x + 0.02 * pink(rng, len(T)) * 30 + rng.normal(0, 0.01, len(T)), times, is_odd


@pytest.mark.parametrize("kind", ["white", "pink", "poisson"])
@pytest.mark.parametrize("shape", [(1, 20_000), (12, 200)])
def test_noise_has_next_to_no_events(kind, shape, rng):
    size = np.prod(shape)
    X = {
        "white": rng.standard_normal(size),
        "pink": pink(rng, size),
        "poisson": rng.poisson(1, size),
    }[kind].reshape(shape)
    assert len(ConvSparseCoder(max_iter=8, random_state=0).fit(X).find_events(X).atom) <= len(X)


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("sizes", [(), (1, 80)])
def test_rare_pulses_keep_their_size_and_shape(noise, sizes, rng):
    times = np.arange(3000, 100_000, 10_000)
    x = train(times, length=100_000) + rng.normal(0, noise, 100_000)
    coder, events = search(x, *sizes)
    assert_found(events, times, 0)
    assert len(coder.components_) == 1
    assert 25 <= coder.atom_size_ <= 80
    assert recovery([BUMP / np.linalg.norm(BUMP)], coder.components_) > 0.999
    assert_allclose(events.amplitude, np.linalg.norm(BUMP), rtol=0.02)
    assert_allclose(coder.reconstruct([x])[0][times], 0.9, atol=0.05)
    assert not len(coder.find_artefacts([x]).start)


@pytest.mark.parametrize(
    ("fault", "start", "stop"),
    [
        ("dropout", 5030, 5230),
        ("step", 5150, 5151),
        ("steps", 5150, 5151),
        ("glitch", 5150, 5151),
        ("glitches", 5150, 5151),
        ("burst", 5100, 7300),
        ("padding", 15_900, 20_000),
    ],
)
def test_a_fault_is_listed_and_spoils_nothing_else(pulses, fault, start, stop, rng):
    inside = (start <= T) & (stop > T)
    spoilt = 100 + pulses
    spoilt += {
        "step": 100 * (start <= T),
        "steps": 100 * ((T - start) // 4000),
        "glitch": 1e6 * inside,
        "glitches": 1e6 * (start % 2000 == T % 2000),
        "burst": rng.normal(0, 5, len(T)) * inside,
    }.get(fault, -spoilt * inside)
    coder, events = search(spoilt, 1, 80)
    assert_found(events, TIMES[~inside[TIMES]])
    listed = coder.find_artefacts([spoilt])
    nearest = np.argmin(abs(listed.start - start))
    assert_allclose([listed.start[nearest], listed.stop[nearest]], [start, stop], atol=50)
    assert np.sum(listed.stop - listed.start) < stop - start + 500
    is_clear = ~np.any((listed.start[:, None] <= T) & (listed.stop[:, None] > T), axis=0)
    assert abs(coder.reconstruct([spoilt])[0] - spoilt)[is_clear].max() < 0.2


@pytest.mark.parametrize("trouble", ["hum", "gain", "units", "dead_channel"])
def test_the_background_does_not_matter(pulses, trouble, rng):
    x = {
        "hum": [pulses + 3 * np.sin(1.005 * T)],
        "gain": [pulses * np.where(T > 9200, 0.1, 1)],
        "units": [1e-14 * pulses, 1e5 * rng.standard_normal(len(T))],
        "dead_channel": [pulses, np.full(len(T), 7.0)],
    }[trouble]
    coder, events = search(np.array(x), 1, 80, channel_axis=0)
    assert_found(events, TIMES)
    waveform = coder.components_[0, 0] / np.linalg.norm(coder.components_[0, 0])
    assert recovery([BUMP / np.linalg.norm(BUMP)], [waveform]) > 0.99
    assert 25 < search(np.array(x), channel_axis=0)[0].atom_size_ < 60
    assert coder.encode([np.array(x)])[0, 0, 12_000:].any()


def test_a_loud_sample_leaves_the_others_their_codes(pulses):
    X = pulses.reshape(10, -1) * np.where(np.arange(10) == 3, 30, 1)[:, None]
    coder = ConvSparseCoder(1, 80, random_state=0).fit(X)
    events = coder.find_events(X)
    assert_array_equal(np.bincount(events.sample), 5)
    assert_allclose(coder.encode(X).sum(axis=(1, 2)) / X.sum(axis=1), 0.225, rtol=0.15)
    for method in (coder.encode, coder.reconstruct, lambda X: coder.find_events(X).snr[-5:]):
        assert_allclose(method(X[9:])[-1], method(X)[-1], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("first", [0, 0.02])
def test_partial_fit_waits_for_the_first_events(pulses, first, rng):
    coder, blank = ConvSparseCoder(max_iter=3, random_state=0), rng.normal(0, first, len(T))
    for batch in (blank, pulses, blank, pulses):
        coder.partial_fit([batch])
    assert_found(coder.find_events([pulses]), TIMES)
    assert recovery(search(pulses)[0].components_, coder.components_) > 0.999


@pytest.mark.parametrize("length", [30, 500])
@pytest.mark.parametrize("density", [0.003, 0.02])
def test_atoms_are_learned_between_loud_bursts(length, density, rng):
    atoms = random_atoms(rng, 2, 1, 20)
    X = planted(rng, atoms, 8, (3000,), density)[0][:, 0]
    is_burst = np.repeat(rng.random((8, 3000 // length)) < 0.25, length, axis=1)
    X += is_burst * rng.normal(0, 50 * X.std(), X.shape)
    assert recovery(atoms[:, 0], ConvSparseCoder(2, 24, random_state=0).fit(X).components_) > 0.95


@pytest.mark.parametrize("sizes", [(), (4, 64), ("auto", 200)])
def test_a_beat_of_several_waves_is_one_event(sizes, rng):
    x, times, is_odd = heartbeats(rng)
    coder, events = search(x, *sizes)
    assert_found(events, times, 4)
    assert not set(events.atom[is_odd]) & set(events.atom[~is_odd])
    assert sizes or (len(coder.components_) == 2 and 150 < coder.atom_size_ < 290)


@pytest.mark.parametrize("seed", range(3))
def test_similar_kinds_are_told_apart_without_luck(seed, rng):
    spike = np.diff(signal.windows.gaussian(20, 2.5), prepend=0) * np.linspace(6, 2, 20)
    gains = np.array([[1, 0.5, 0.1], [1, 0.1, 0.5], [0.1, 1, 0.6]])
    times, kinds = (
        100 + 110 * np.arange(180) + rng.integers(60, size=180),
        rng.integers(3, size=180),
    )
    x = np.array([train(times, spike, channel[kinds]) for channel in gains.T])
    x += rng.normal(0, 0.06, x.shape) + rng.normal(0, 0.2, len(T))  # most of it is shared
    coder = ConvSparseCoder(channel_axis=0, random_state=seed).fit([x])
    assert adjusted_rand_score(coder.find_events([x]).atom, kinds) > 0.95


def test_overlapping_events_stay_apart_and_a_small_kind_is_kept(rng):
    large = np.sort(rng.choice(T[100:-100:130], 60, replace=False))
    small = np.concatenate(
        [large[::6] + rng.integers(3, 12, 10), T[150:-200:390] + rng.integers(30, size=51)]
    )
    x = train(large, BUMP, 4) + train(small, WAVE) + rng.normal(0, 0.02, len(T))
    coder, events = search(x, 2, 40)
    is_large = abs(events.amplitude) > 6
    assert_allclose(events.position[is_large, 0], large, atol=1)
    assert_allclose(events.position[~is_large, 0], np.sort(small), atol=1)
    n_close = np.count_nonzero(np.diff(events.position[:, 0]) < 14)
    assert len(coder.find_events([x], min_distance=14).atom) == len(events.atom) - n_close < 112


def test_a_faint_beat_counts_where_a_steady_rhythm_lacks_one(rng):
    extra, heights = TIMES[[10, 30]] + 170, np.where(np.arange(50) % 20 == 15, 0.05, 1)
    x = train(TIMES, BUMP, heights) + train(extra, BUMP, 0.05) + rng.normal(0, 0.02, len(T))
    assert_found(search(x, 1, 80)[1], TIMES, 3)


def test_chance_overlaps_are_no_kind_of_their_own(rng):
    times = rng.choice(100_000, 400, replace=False)
    coder, events = search(train(times, length=100_000) + rng.normal(0, 0.02, 100_000))
    assert len(coder.components_) == 1 and coder.atom_size_ < 60
    assert 0.93 * 400 < len(events.atom) <= 400


def test_a_crowd_of_events_is_no_burst_of_noise(rng):
    times = np.concatenate([start + rng.integers(30, 45, 12).cumsum() for start in T[500::2500]])
    coder, events = search(x := train(times, WAVE) + rng.normal(0, 0.02, len(T)), 1, 28)
    assert_found(events, times)
    assert not len(coder.find_artefacts([x]).start)


def test_events_that_overlap_throughout_are_found():
    data = csc.datasets.make_sparse_signals(noise_std=0.01, random_state=0)
    events = ConvSparseCoder(dictionary=data.dictionary).fit(data.X).find_events(data.X)
    origins = events.position[:, 0] - abs(data.dictionary).argmax(axis=1)[events.atom] + 16
    true = data.codes[events.sample, events.atom, origins.clip(0, 1023)]
    assert np.mean(abs(events.amplitude - true) < 0.1) > 0.9
    assert np.count_nonzero(true) > 0.95 * np.count_nonzero(data.codes)


def test_a_search_over_beta_leaves_the_events_as_they_were(pulses):
    X = pulses.reshape(5, -1)
    grid = GridSearchCV(ConvSparseCoder(1, 80, random_state=0), {"beta": [0.01, 0.3]}, cv=2).fit(X)
    assert grid.best_score_ > 0.9
    assert_allclose(grid.best_estimator_.find_events(X).position[:, 0], TIMES % 4000, atol=1)


def test_the_columns_mean_what_they_say(rng):
    places, heights = TIMES + rng.uniform(-0.5, 0.5, 50), rng.uniform(1, 2, 50)
    x = heights @ np.exp(-((T - places[:, None]) ** 2) / 18) + rng.normal(0, 0.02, len(T))
    x[TIMES[7] + 3] += 0.6
    atom = np.exp(-(np.arange(-20, 21) ** 2) / 18)
    coder = ConvSparseCoder(dictionary=[atom]).fit([x])
    table = coder.find_events([x], sampling_rate=100, as_frame=True)
    assert list(table) == ["sample", "atom", "position", "amplitude", "snr", "misfit", "location"]
    assert np.median(abs(100 * table.location - places)) < 0.05
    assert_allclose(table.amplitude, heights * np.linalg.norm(atom), rtol=0.06)
    assert_allclose(table.snr, table.amplitude / 0.02, rtol=0.4)
    assert np.median(table.snr / table.amplitude) == pytest.approx(50, rel=0.1)
    assert table.misfit.idxmax() == 7
    for name, column in (("min_snr", table.snr), ("min_amplitude", table.amplitude)):
        bar = np.sort(column)[24:26].mean()
        assert_array_equal(
            coder.find_events([x], **{name: bar}).position[:, 0], table.position[column > bar]
        )


@pytest.mark.parametrize("name", ["min_snr", "min_distance", "sampling_rate", "as_frame"])
def test_bad_options_are_named(name):
    with pytest.raises(ValueError, match=name):
        ConvSparseCoder(dictionary=[BUMP]).fit([T % 7]).find_events([T % 7], **{name: -1})


def test_tiles_of_a_long_recording_leave_no_seams(pulses, monkeypatch):
    coder, whole = search(pulses, 1, 40)
    approximation = coder.reconstruct([pulses])[0]
    for module in ("events.finder", "sparse.coding"):
        monkeypatch.setattr(f"sklearn_csc._models.{module}.TILE_VALUES", 6000)
    assert_array_equal(coder.find_events([pulses]).position, whole.position)
    assert_allclose(coder.reconstruct([pulses])[0], approximation, atol=0.05)


def test_a_model_of_events_is_stored_whole(pulses, tmp_path):
    coder, X = search(pulses)[0], pulses.reshape(10, -1)
    csc.save(coder, tmp_path / "coder.npz")
    assert_array_equal(csc.load(tmp_path / "coder.npz").encode(X), coder.encode(X))


def test_the_textbook_problem_sets_nothing_aside(pulses):
    pulses[5150] = 1e3
    coder = ConvSparseCoder(dictionary=[BUMP], beta_scale="absolute", baseline=None).fit([pulses])
    assert not len(coder.find_artefacts([pulses]).start)
    assert abs(coder.find_events([pulses]).position - 5150).min() <= 1


def spot(shape, place):
    lags = np.indices(shape).T - place
    return np.exp(-np.square(lags).sum(axis=-1).T / 4.5)


@pytest.mark.parametrize(("shape", "size"), [((130, 140), 11), ((24, 50, 70), 9)])
def test_spots_over_two_decades_are_each_one_event(shape, size, rng):
    grid = np.array(np.meshgrid(*(np.arange(12, n - 8, 22) for n in shape))).reshape(len(shape), -1)
    places = grid.T + rng.uniform(-2, 2, grid.T.shape)
    peaks = rng.permutation(np.geomspace(30, 3000, len(places)))
    image = rng.poisson(20 + sum(a * spot(shape, p) for a, p in zip(peaks, places, strict=True)))
    image[(1,) * len(shape)] = 10**6
    coder = ConvSparseCoder(dictionary=[spot((size,) * len(shape), size // 2)]).fit([image])
    events = coder.find_events([image])
    distances = np.linalg.norm(places[:, None] - events.location, axis=-1)
    assert len(events.atom) == len(places)
    assert distances.min(axis=1).max() < 1
    assert distances.min(axis=1)[peaks > 300].max() < 0.2
    heights = events.amplitude[distances.argmin(axis=1)] * coder.components_.max()
    assert np.median((heights / peaks)[peaks > 300]) == pytest.approx(1, abs=0.02)
    assert_array_equal(coder.find_artefacts([image]).start, [(1,) * len(shape)])
    assert f"location_{len(shape) - 1}" in coder.find_events([image], as_frame=True)
    assert len(coder.find_events(rng.poisson(2, (4, *shape))).atom) <= 4


@pytest.mark.filterwarnings("ignore:beta=.*every code zero")
@pytest.mark.parametrize("odd", ["zeros", "missing", "one", "short", "huge", "float32"])
def test_odd_samples_give_finite_results(pulses, odd):
    coder = ConvSparseCoder(1, 80, nan_policy="omit", random_state=0).fit([pulses])
    x = {
        "zeros": np.zeros(len(T)),
        "missing": np.append(np.full(900, np.nan), 1),
        "one": np.ones(1),
        "short": pulses[170:240],
        "huge": 1e100 * pulses,
        "float32": (1e-25 * pulses).astype(np.float32),
    }[odd]
    assert np.isfinite(coder.reconstruct([x])[0]).all()
    assert np.isfinite(coder.score([x]))
    expected = {"short": 1, "huge": 50, "float32": 50}.get(odd, 0)
    assert len(coder.find_events([x]).atom) == expected


def test_a_denoiser_removes_hum_and_bands_around_events(rng):
    x, denoiser = heartbeats(rng)[0], csc.GradientFlowDenoiser(max_iter=30, random_state=0)
    band = signal.sosfilt(
        signal.butter(4, [0.12, 0.66], "band", output="sos"), rng.normal(0, 0.3, len(T))
    )
    for noise in (0.3 * np.sin(1.005 * T), band):
        assert np.std(denoiser.fit_transform([x + noise])[0] - x) < noise.std() / 10 ** (7 / 20)


def test_a_denoiser_leaves_what_may_be_signal(rng):
    rhythm = signal.lfilter([1], [1, -1.85, 0.95], rng.standard_normal(8000))
    waves = signal.sosfilt(signal.butter(4, 0.5, output="sos"), rhythm + 50 * pink(rng, 8000))
    for X in (csc.datasets.make_sparse_signals(20, 512, random_state=0).X, waves[None]):
        denoised = csc.GradientFlowDenoiser(max_iter=30, random_state=0).fit_transform(X)
        assert np.std(denoised - X) < 0.03 * np.std(X)
