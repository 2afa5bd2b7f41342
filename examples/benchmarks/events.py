"""Finding events in real recordings and in planted spots, with defaults unless sizes are named."""

import numpy as np
from common import run_parts, timed
from scipy import signal, spatial
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits

from sklearn_csc import ConvSparseCoder, GradientFlowDenoiser, datasets

TOLERANCE = 0.15  # seconds


def pair_up(found, true, reach):
    """Indices of found and true places that are each other's nearest, within reach."""
    found, true = (np.reshape(places, (len(places), -1)) for places in (found, true))
    if not len(found):
        return np.empty((2, 0), int)
    distances, nearest = spatial.KDTree(found).query(true)
    mutual = spatial.KDTree(true).query(found[nearest])[1] == np.arange(len(true))
    hits = np.flatnonzero(mutual & (distances <= reach))
    return nearest[hits], hits


def f1(found, true, reach):
    return 2 * len(pair_up(found, true, reach)[0]) / (len(found) + len(true))


def search(x, *sizes, seed=0):
    coder = ConvSparseCoder(*sizes, channel_axis=0 if x.ndim == 2 else None, random_state=seed)
    return coder.fit([x]), coder.find_events([x])


def records(data):
    return {path.stem: dict(np.load(path)) for path in sorted(data.glob("ecg/records/*.npz"))}


def beat_score(x, record, *sizes):
    return f1(search(x, *sizes)[1].position, record["beats"], TOLERANCE * record["rate"])


def beats(data):
    from wfdb.processing import xqrs_detect

    def peer(x, record):
        found = xqrs_detect((x - np.median(x)) / 200, record["rate"], verbose=False)
        return f1(found, record["beats"], TOLERANCE * record["rate"])

    def at_a_third(x, record):
        slow = {"beats": record["beats"] / 3, "rate": record["rate"] / 3}
        return beat_score(signal.resample_poly(x - np.median(x), 1, 3), slow)

    for lead, name, score in (
        (0, "defaults", beat_score),
        (0, "atom_size=200", lambda x, record: beat_score(x, record, "auto", 200)),
        (0, "4 atoms of 64", lambda x, record: beat_score(x, record, 4, 64)),
        (0, "at 120 Hz", at_a_third),
        (0, "XQRS", peer),
        (1, "defaults", beat_score),
        (1, "XQRS", peer),
    ):
        scores = {key: score(each["signal"][lead], each) for key, each in records(data).items()}
        noisy, values = scores.pop("118e06"), list(scores.values())
        print(
            f"lead {lead}, {name}: mean F1 {np.mean(values):.4f}, least {min(values):.3f}; "
            f"118e06 {noisy:.3f}"
        )


def faults(data):
    scores = {}
    for name in ("103", "119", "208", "221"):
        record = records(data)[name]
        x, other = (record["signal"] - 1024) / 200
        seconds = np.arange(len(x)) / record["rate"]
        is_inside = (seconds > 200) & (seconds < 210)
        for fault, spoilt in {
            "none": x,
            "burst": x + is_inside * np.random.default_rng(0).normal(0, 3, len(x)),
            "dropout": np.where(is_inside, 0, x + 5),
            "step": x + 50 * (seconds > 200),
            "hum": x + 0.3 * np.sin(2 * np.pi * 50 * seconds),
            "gain": x * np.where(seconds > 300, 0.1, 1),
            "units": np.stack([x, 1000 * other]),
        }.items():
            scores.setdefault(fault, []).append(beat_score(spoilt, record))
    for fault, values in scores.items():
        print(f"{fault}: least F1 {min(values):.3f}, counting the beats inside the fault")


def ventricular(data):
    for name, record in records(data).items():
        is_ventricular = record["kinds"] == "V"
        if is_ventricular.sum() > 50:
            events = search(record["signal"][0], 4, 200)[1]
            found, true = pair_up(events.position, record["beats"], TOLERANCE * record["rate"])
            counts = np.bincount(events.atom, minlength=4)
            hits = np.bincount(events.atom[found], is_ventricular[true], 4)
            own = 2 * hits > counts
            score = 2 * hits[own].sum() / (counts[own].sum() + is_ventricular.sum())
            print(f"{name}: F1 {score:.3f} for the atoms that are mostly ventricular")


def noise(_):
    for name, draw in {
        "white": lambda rng, n: rng.standard_normal(n),
        "pink": lambda rng, n: np.fft.irfft(
            np.fft.rfft(rng.standard_normal(n)) / np.arange(1, n // 2 + 2) ** 0.5
        ),
        "Poisson": lambda rng, n: rng.poisson(2, n),
    }.items():
        samples = [draw(np.random.default_rng(n), n) for n in (2000, 20_000, 50_000, 200_000)]
        print(f"{name}: {np.mean([len(search(x)[1].atom) for x in samples])} events a sample")


def tetrode(data):
    record = np.load(data / "recordings/tetrode_planted.npz")
    for sizes in ((4, 45), ()):
        for seed in range(5):
            coder, events = search(record["signal"], *sizes, seed=seed)
            found, true = pair_up(events.position, record["times"], 8)
            score = f1(events.position, record["times"], 8)
            index = adjusted_rand_score(events.atom[found], record["unit"][true])
            print(f"atoms {coder.components_.shape}: F1 {score:.3f}, adjusted Rand {index:.3f}")


def purkinje(data):
    record, rng = np.load(data / "recordings/purkinje.npz"), np.random.default_rng(0)
    x, rate = record["signal"], int(record["rate"])
    troughs = signal.find_peaks(-x[:-80], 1.0, distance=50)[0]
    spikes = np.array([x[t - 40 : t + 80] for t in troughs[troughs >= 40]])
    spikes *= signal.windows.tukey(120, 0.2)
    background = x[signal.oaconvolve(abs(x) > 0.22, np.ones(240), "same") < 0.5]
    times, mean = np.arange(rate // 2, len(background) - rate // 2, rate), spikes.mean(axis=0)
    for size in (0.25, 1, 4):
        spliced, chosen = background.copy(), size * rng.choice(spikes, len(times))
        spliced[times[:, None] + np.arange(-40, 80)] += chosen
        coder, events = search(spliced)
        found, true = pair_up(events.position, times, 20)
        ratios = abs(events.amplitude[found]) / np.linalg.norm(chosen[true], axis=1)
        likeness = abs(np.correlate(coder.components_[0], mean, "full")).max()
        print(
            f"size {size}: F1 {f1(events.position, times, 20):.3f}, amplitudes "
            f"{np.median(ratios):.3f} of the true, "
            f"correlation {likeness / np.linalg.norm(mean):.3f}"
        )


def bearing(data):
    for name in ("outer_race", "healthy"):
        x = np.load(data / f"recordings/bearing_{name}.npz")["signal"]
        print(f"{name}: {len(search(x[0])[1].atom)} events; both channels {len(search(x)[1].atom)}")


def spots(_):
    def spot(size, offsets):
        lags = np.arange(size) - size // 2
        return np.outer(*(np.exp(-((lags - offset) ** 2) / (2 * 1.5**2)) for offset in offsets))

    rng, scene = np.random.default_rng(0), np.full((512, 512), 20.0)
    places, peaks = rng.uniform(10, 502, (200, 2)), np.geomspace(18, 1800, 200)
    for place, peak in zip(places, peaks, strict=True):
        row, column = pixel = np.rint(place).astype(int)
        scene[row - 9 : row + 10, column - 9 : column + 10] += peak * spot(19, place - pixel)
    image = rng.poisson(scene)
    for name, options in (
        ("the true spot", {"dictionary": [spot(11, (0, 0))]}),
        ("one learned atom", {"n_components": 1, "atom_size": 11}),
        ("defaults", {}),
    ):
        coder = ConvSparseCoder(random_state=0, **options).fit([image])
        events = coder.find_events([image])
        found, true = pair_up(events.location, places, 2)
        errors = np.linalg.norm(events.location[found] - places[true], axis=1)[true >= 100]
        heights = events.amplitude * coder.components_.max(axis=(1, 2))[events.atom]
        share = np.median((heights[found] / peaks[true])[true >= 100])
        print(
            f"{name}: F1 {f1(events.location, places, 2):.3f}; the brighter half is "
            f"{errors.mean():.2f} pixels off, at {share:.3f} of its size"
        )


def denoising(data):
    def change(X, reference, **options):
        return (
            np.array(GradientFlowDenoiser(random_state=0, **options).fit_transform(X)) - reference
        )

    x, rng = (records(data)["103"]["signal"][0, :40_000] - 1024) / 200, np.random.default_rng(0)
    band = signal.butter(4, [20, 120], "band", fs=360, output="sos")
    for name, added in (
        ("0.3 mV of hum", 0.3 * np.sin(2 * np.pi * 50 / 360 * np.arange(len(x)))),
        ("0.1 mV from 20 to 120 Hz", signal.sosfilt(band, rng.normal(0, 0.135, len(x)))),
    ):
        print(f"{name}: gains {20 * np.log10(added.std() / change([x + added], x).std()):.1f} dB")
    X = datasets.make_sparse_signals(20, 512, random_state=0).X
    print(f"clean sparse signals change by {change(X, X).std() / X.std():.1%}")
    eeg = np.load(data / "recordings/eeg_rest.npz")["signal"]
    (hertz, before), (_, after) = (
        signal.welch(y, 200) for y in (eeg, change([eeg], 0, channel_axis=0)[0])
    )
    is_beta = (hertz > 13) & (hertz < 30)
    print(
        f"the EEG keeps {after[:, is_beta].sum() / before[:, is_beta].sum():.1%} of its beta band"
    )


def speed(data):
    import tracemalloc

    leads = [record["signal"][0] for record in records(data).values()]
    search(leads[0])
    seconds = [timed(lambda x=x: search(x), 2)[1] for x in leads]
    print(
        f"ten minutes, learned and searched: {np.mean(seconds):.2f} s, at most {max(seconds):.2f}"
    )
    coder, rng = search(leads[1])[0], np.random.default_rng(0)
    for repeats in (1, 10, 100):
        x = np.tile(leads[1], repeats) + rng.standard_normal(repeats * len(leads[1]), np.float32)
        taken = timed(lambda x=x: coder.find_events([x]))[1]
        tracemalloc.start()
        coder.find_events([x])
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        print(f"{10 * repeats} minutes, searched: {taken:.2f} s, {peak:.0f} MiB")


if __name__ == "__main__":
    parts = beats, faults, ventricular, noise, tetrode, purkinje, bearing, spots, denoising, speed
    with threadpool_limits(1):
        run_parts(__doc__, *parts)
