"""Time every public method on a tiny and a large input, and sort by the gap to a baseline.

The baseline is what SciPy takes to correlate the same input with each first-layer atom once (by
the faster of its direct and FFT methods), or with one 5-wide atom where there are no atoms.
"passes" is a call's time in such units. Iterative methods need several; the tiny inputs show
the fixed cost of a call.
"""

import itertools
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from common import run_parts, timed
from scipy import ndimage, signal
from threadpoolctl import threadpool_limits

import sklearn_csc as csc
from sklearn_csc import datasets, theory

SHAPES = {
    "tiny": [(4, 83), (4, 19, 23), (4, 9, 11, 10)],
    "large": [(4, 21_011), (4, 131, 149), (4, 23, 29, 27)],
}
ATOM_SIZES = (13, 6, 3)
LABELS = [0, 1, 0, 1]


def make_input(shape, dtype):
    rng = np.random.default_rng(7)
    spikes = rng.standard_normal(shape) * (rng.random(shape) < 0.02)
    smooth = ndimage.gaussian_filter(spikes, [0] + [1.2] * (len(shape) - 1))
    return (smooth / smooth.std() + 0.1 * rng.standard_normal(shape)).astype(dtype)


def one_pass(X, size):
    atom = np.ones((1, *[size] * (X.ndim - 1)), X.dtype)
    calls = partial(ndimage.correlate, X, atom), partial(signal.fftconvolve, X, atom, "same")
    return min(timed(call, 3)[1] for call in calls)


def estimators(size):
    """Yield a label, an estimator with a short fit, and the names of its methods."""
    coding = ("encode", "decode", "transform", "reconstruct", "partial_fit")
    for algorithm in ("lasso", "threshold", "omp"):
        limit = 3 if algorithm == "omp" else None
        coder = csc.ConvSparseCoder(
            12, size, algorithm=algorithm, max_stripe_nonzeros=limit, max_iter=2
        )
        yield f"coder {algorithm}", coder, (*coding, "inverse_transform", "find_events", "score")
    for pursuit in ("thresholding", "basis_pursuit", "ml_ista", "ml_fista"):
        yield (
            f"layered {pursuit}",
            csc.LayeredThresholdingTransformer((12, 8), (size, 3), pursuit=pursuit, max_iter=3),
            coding,
        )
    classifier = csc.LayeredThresholdingClassifier((12, 8), (size, 3), max_iter=2)
    yield "classifier", classifier, ("predict", "predict_proba", "decision_function", "transform")
    flowing = ("transform", "score", "energy", "energy_gradient", "trajectory", "partial_fit")
    for flow, tied in (("skip", False), ("skip", True), ("autoencoder", False)):
        yield (
            f"flow {flow}{' tied' * tied}",
            csc.GradientFlowDenoiser(12, size, flow=flow, tied=tied, max_iter=4),
            flowing,
        )
    yield "patches", csc.PatchDenoiser(patch_size=size, stride=2, max_iter=2), ("transform",)


def calls(X, size, folder):
    """Yield a name, a call, and the atoms that its baseline counts."""
    inputs = {"decode": "encode", "inverse_transform": "transform"}
    for label, model, methods in estimators(size):
        yield f"{label}: fit", partial(model.set_params(random_state=0).fit, X, LABELS), 12
        for method in methods:
            argument = getattr(model, inputs[method])(X) if method in inputs else X
            yield f"{label}: {method}", partial(getattr(model, method), argument), 12
    yield "noise_map", lambda: [csc.noise_map(x) for x in X], 1
    yield "estimate_noise", lambda: [csc.estimate_noise(x) for x in X], 1
    if X.ndim == 3:
        yield "denoise", lambda: [csc.denoise(x) for x in X], 32
        yield "restore", lambda: [csc.restore(x, np.full((3, 3), 1 / 9)) for x in X], 32
    coder = csc.ConvSparseCoder(12, size, max_iter=1, random_state=0).fit(X)
    yield "find_artefacts", partial(coder.find_artefacts, X), 12
    yield "save", partial(csc.save, coder, folder / "model.npz"), 12
    yield "load", partial(csc.load, folder / "model.npz"), 12
    yield "psnr_scorer", partial(csc.psnr_scorer, model, X, X), 12
    yield from theory_calls(coder, X, size)


def theory_calls(coder, X, size):
    atoms, codes = coder.components_, coder.encode(X)
    yield "mutual_coherence", partial(theory.mutual_coherence, atoms), 12
    for measure in (theory.stripe_sparsity, theory.patch_sparsity, theory.patch_norm):
        yield measure.__name__, lambda f=measure: [f(maps, size) for maps in codes], 12
    deeper = np.ones((8, 12, *[3] * (X.ndim - 1)))
    yield "effective_dictionary", partial(theory.effective_dictionary, [atoms, deeper]), 12
    options = {"atom_size": size, "stripe_sparsity": 1, "n_components": 12, "random_state": 0}
    make = partial(datasets.make_sparse_signals, len(X), X.shape[1:], **options)
    yield "make_sparse_signals", make, 12
    planted = make()
    for name in ("uniqueness", "stability", "thresholding", "basis_pursuit"):
        certify = getattr(theory, f"certify_{name}")
        yield certify.__name__, partial(certify, [planted.dictionary], [planted.codes]), 12
    yield "solve_dcp", partial(theory.solve_dcp, [planted.dictionary], planted.X, 1), 12


def everything(_):
    rows = []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for (scale, shapes), rank, dtype in itertools.product(
            SHAPES.items(), (1, 2, 3), ("float32", "float64")
        ):
            X, size = make_input(shapes[rank - 1], dtype), ATOM_SIZES[rank - 1]
            baseline = one_pass(X, size)
            for name, call, n_atoms in calls(X, size, Path(folder)):
                seconds = timed(call, 2)[1]
                rows.append(
                    (scale, seconds / (n_atoms * baseline), seconds, f"{name}, {rank}-D {dtype}")
                )
    for scale, passes, seconds, name in sorted(rows, key=lambda row: (row[0], -row[1])):
        print(f"{scale:5} {passes:9.1f} passes {1000 * seconds:9.1f} ms  {name}")


def growth(_):
    """Every call on images, and on images of ten times the size."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        size, times = ATOM_SIZES[1], {}
        for shape in ((4, 92, 104), (4, 291, 329)):
            for name, call, _ in calls(make_input(shape, "float32"), size, Path(folder)):
                times.setdefault(name, []).append(timed(call, 2)[1])
    for name, (small, large) in sorted(times.items(), key=lambda row: row[1][0] / row[1][1]):
        print(f"{large / small:5.1f}× {1000 * large:9.1f} ms  {name}")


if __name__ == "__main__":
    with threadpool_limits(1):
        run_parts(__doc__, everything, growth)
