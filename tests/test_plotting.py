import subprocess
import sys

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import signal
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError

import sklearn_csc as csc
from sklearn_csc import plotting

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def render_and_close():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def pixels(ax):
    return np.ma.filled(ax.images[0].get_array(), np.nan)


def scaled(atom):
    return atom / np.abs(atom).max()


def planted(shape, places):
    """A coder, and a signal with the bump or the dip of each ``(atom, *position)``."""
    atoms = np.zeros((2, *[3] * len(shape)))
    atoms[0][(1,) * len(shape)], atoms[1][(1,) * len(shape)] = 1, -1
    x = np.zeros(shape)
    for atom, *position in places:
        x[tuple(position)] = 5 - 8 * atom
    coder = csc.ConvSparseCoder(
        dictionary=atoms, positive=True, baseline=None, beta_scale="absolute"
    )
    return coder.fit([x]), x


def test_waveforms(rng):
    atoms = rng.standard_normal((3, 2, 9))
    lines = plotting.AtomsDisplay(atoms, 0).plot(n_columns=1).ax_.lines
    drawn = np.reshape([line.get_ydata() for line in lines], atoms.shape)
    for row, atom in enumerate(atoms):
        np.testing.assert_allclose(scaled(drawn[row] + row), scaled(atom))


def test_grey_and_colour_atoms_lie_in_reading_order(rng):
    atoms = rng.standard_normal((5, 4, 6, 3))
    grey = pixels(plotting.AtomsDisplay(atoms[..., 0]).plot(n_columns=3).ax_)
    colour = pixels(plotting.AtomsDisplay(atoms, -1).plot(n_columns=3).ax_)
    np.testing.assert_allclose(grey[5:, 7:13], scaled(atoms[4, ..., 0]))
    np.testing.assert_allclose(colour[:4, 14:, :3], (scaled(atoms[2]) + 1) / 2)
    assert np.isnan(grey[5:, 14:]).all()


@pytest.mark.parametrize(("shape", "axis"), [((3, 4, 5), None), ((2, 4, 5), 0), ((20, 9), 0)])
def test_every_slice_and_channel_is_drawn_once(shape, axis, rng):
    atom = rng.standard_normal(shape)
    drawn = pixels(plotting.AtomsDisplay([atom], axis).plot().ax_)
    np.testing.assert_allclose(np.sort(drawn[np.isfinite(drawn)]), np.sort(scaled(atom), None))


@pytest.mark.parametrize("link", [None, "pool"])
def test_deeper_atoms_are_drawn_in_the_signals_space(link, rng):
    first, second = rng.standard_normal((2, 5)), rng.standard_normal((1, 4 if link else 2, 3))
    model = csc.LayeredThresholdingTransformer(dictionaries=[first, second], link=link)
    model.fit(rng.standard_normal((2, 40)))
    drawn = plotting.AtomsDisplay.from_estimator(model, layer=1).ax_.lines[0].get_ydata()
    maps = np.kron(second[0, :2] - second[0, 2:], [1, 0])[:, :-1] if link else second[0]
    expected = sum(map(signal.convolve, maps, first, strict=True))
    np.testing.assert_allclose(scaled(np.trim_zeros(drawn)), scaled(expected))


def test_atoms_of_a_patch_learner(rng):
    model = csc.PatchDenoiser(PCA(2), (3, 4)).fit(rng.standard_normal((1, 12, 12)))
    drawn = pixels(plotting.AtomsDisplay.from_estimator(model, max_atoms=1).ax_)
    np.testing.assert_allclose(drawn, scaled(model.estimator_.components_[0]).reshape(3, 4))


@pytest.mark.parametrize(
    ("shape", "places", "codes", "events"),
    [
        ((40,), [(0, 7), (1, 30)], [[7, 0], [30, 1]], [[7, 5], [30, -3]]),
        ((12, 20), [(0, 2, 7), (1, 9, 15)], [[7, 2], [15, 9]], [[7, 2], [15, 9]]),
        ((6, 8, 9), [(0, 1, 2, 3), (1, 4, 6, 7)], [[3, 2], [7, 6]], [[3, 2], [7, 6]]),
    ],
)
def test_marks_lie_where_the_atoms_were_planted(shape, places, codes, events):
    coder, x = planted(shape, places)
    for display, expected in ((plotting.CodesDisplay, codes), (plotting.EventsDisplay, events)):
        marks = display.from_estimator(coder, [0 * x, x], sample=1).marks_
        order = np.argsort(-marks.get_sizes())
        np.testing.assert_array_equal(marks.get_offsets()[order], expected)
        assert len(np.unique(marks.get_facecolors(), axis=0)) == 2


def test_strided_codes_lie_over_their_place_in_the_signal():
    x = np.eye(32)[[12]]
    model = csc.LayeredThresholdingTransformer(
        dictionaries=[[[0, 1, 0]], [[[0, 1, 0]]]], stride=2, baseline=None
    )
    marks = plotting.CodesDisplay.from_estimator(model.fit(x), x).marks_
    np.testing.assert_array_equal(marks.get_offsets(), [[12, 0]])


def test_potentials_add_up_to_the_flows_energy(rng):
    X = rng.standard_normal((1, 200)) * 2
    flow = csc.GradientFlowDenoiser(1, 3, n_steps=2, noise_std=1, max_iter=5, random_state=0).fit(X)
    slopes, curves = plotting.ActivationDisplay.from_estimator(flow, step=1, max_response=20).axes_
    t, potential = curves.lines[0].get_data()
    responses = np.correlate(np.pad(X[0], 1, "symmetric"), flow.components_[1, 0])
    assert np.interp(responses, t, potential).sum() == pytest.approx(flow.energy(X, 1)[0], rel=1e-3)
    np.testing.assert_allclose(slopes.lines[0].get_ydata(), np.gradient(potential, t), atol=1e-3)


def test_flow_and_objective(rng):
    X = rng.standard_normal((2, 60))
    flow = csc.GradientFlowDenoiser(atom_size=3, n_steps=2, tied=True, max_iter=4).fit(X)
    first, _, last, energy = plotting.FlowDisplay.from_estimator(flow, X, sample=-1).axes_
    np.testing.assert_allclose(first.lines[0].get_ydata(), X[1])
    np.testing.assert_allclose(last.lines[0].get_ydata(), flow.transform(X)[1])
    ends = flow.energy([X[1], flow.transform(X)[1]])
    np.testing.assert_allclose(energy.lines[0].get_ydata()[[0, -1]], ends)
    line = plotting.ObjectiveDisplay.from_estimator(flow).ax_.lines[0]
    np.testing.assert_array_equal(line.get_data(), [[1, 2, 3, 4], flow.objective_history_])


def test_before_and_after_unflatten_and_use_the_given_axes(rng):
    X, axes = rng.standard_normal((3, 120)), plt.subplots(1, 3)[1]
    model = csc.PatchDenoiser(PCA(2), 3, signal_shape=(10, 12)).fit(X)
    plotting.BeforeAfterDisplay.from_estimator(model, X, sample=2, ax=axes)
    before, after = X[2].reshape(10, 12), model.transform(X)[2].reshape(10, 12)
    np.testing.assert_allclose([pixels(ax) for ax in axes], [before, after, before - after])
    assert axes[0].images[0].get_clim() == axes[1].images[0].get_clim()


def test_mistakes_are_named():
    coder, x = planted((40,), [(0, 7)])
    with pytest.raises(NotFittedError):
        plotting.AtomsDisplay.from_estimator(csc.ConvSparseCoder())
    with pytest.raises(ValueError, match="layer must be"):
        plotting.AtomsDisplay.from_estimator(coder, layer=1)
    with pytest.raises(ValueError, match="trajectory"):
        plotting.FlowDisplay.from_estimator(coder, [x])
    with pytest.raises(ValueError, match="learned nothing"):
        plotting.ObjectiveDisplay.from_estimator(coder)
    with pytest.raises(ValueError, match="3 axes"):
        plotting.BeforeAfterDisplay(x, x).plot(plt.gca())


def test_matplotlib_is_needed_only_to_draw():
    code = (
        "import sys; sys.modules['matplotlib'] = None; from sklearn_csc import plotting; "
        "plotting.ObjectiveDisplay([1, 2]).plot()"
    )
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert '"plot" extra' in errors.splitlines()[-1]


@pytest.mark.parametrize("as_frame", [False, True])
def test_each_event_is_marked_on_its_own_channel_in_seconds(as_frame, rng):
    atoms = np.eye(2)[:, :, None] * np.hanning(9)
    x = rng.normal(0, 0.01, (2, 300))
    x[0, 96:105] += np.hanning(9)
    x[1, 196:205] += np.hanning(9)
    coder = csc.ConvSparseCoder(dictionary=atoms, channel_axis=0).fit([x])
    events = coder.find_events([x], as_frame=as_frame)
    display = plotting.EventsDisplay(x * [[1], [1e6]], events, channel_axis=0, sampling_rate=100)
    np.testing.assert_allclose(display.plot().marks_.get_offsets(), [[1, 1], [2, 0]], atol=0.01)
    assert display.ax_.get_xlabel() == "Time (s)"
    ax = plotting.AtomsDisplay.from_estimator(coder, sampling_rate=100).ax_
    assert [text.get_text() for text in ax.get_legend().texts] == ["Channel 0", "Channel 1"]
    assert ax.get_xticklabels()[1].get_text() == "0.08"
