"""Coding with defaults beside SPORCO and alphacsc: time to 0.1% above the optimum, one thread."""

import itertools
from pathlib import Path

import numpy as np
import sporco.fft
import sporco.util
from common import read_ecg, run_parts, speed_up, timed
from scipy import fft, ndimage, stats
from skimage import color
from skimage import data as photos
from skimage.io import imread
from sporco.admm.cbpdn import ConvBPDN
from sporco.signal import tikhonov_filter
from threadpoolctl import threadpool_limits

from sklearn_csc import ConvSparseCoder

PATIENCE = 120  # seconds, after which a peer has missed
EXACT = {"beta_scale": "absolute", "baseline": None, "channel_axis": -1, "boundary": "circular"}
sporco.fft.pyfftw_threads = 1


def high_pass(photo):
    """A photo as SPORCO's manual prepares it, with a channel axis."""
    return tikhonov_filter(np.atleast_3d(photo).astype(np.float32), 5, 16)[1].astype(np.float32)


def objective(signal, atoms, maps, beta, origin):
    """Computed by FFT in double precision, apart from both solvers. Maps are (K, *spatial)."""
    shape, axes = signal.shape[:-1], range(1, signal.ndim)
    spectra = fft.rfftn(atoms.astype(float), shape, axes) * fft.rfftn(maps, axes=axes)[..., None]
    axes = tuple(range(len(shape)))
    model = np.roll(fft.irfftn(spectra.sum(axis=0), shape, axes), -origin, axes)
    return np.sum((signal - model) ** 2) / 2 + beta * np.abs(maps).sum(dtype=float)


def time_ours(coder, signal, measure):
    """The target, and the seconds with default settings: infinite if they miss it."""
    codes, seconds = timed(lambda: coder.encode([signal])[0], 3)
    target = 1.001 * measure(coder.set_params(tol=3e-3).encode([signal])[0])
    return target, seconds if measure(codes) <= target else np.inf


def time_sporco(signal, atoms, beta, target):
    """The better of two choices of rho. The objective's own cost is left out."""
    rank, best = signal.ndim - 1, np.inf
    dictionary = np.moveaxis(atoms, 0, -1)
    data = (
        (dictionary[..., 0, :], signal[..., 0]) if signal.shape[-1] == 1 else (dictionary, signal)
    )
    for choice in ({}, {"rho": 50 * beta + 0.5, "AutoRho": {"Enabled": False}}):
        options = ConvBPDN.Options({"FastSolve": True, "MaxMainIter": 4, "RelStopTol": 0, **choice})
        solver, spent = ConvBPDN(*data, beta, options, dimK=0, dimN=rank), 0.0
        while spent < min(best, PATIENCE):
            spent += timed(solver.solve)[1]
            maps = np.moveaxis(solver.getcoef().reshape(*signal.shape[:-1], -1), -1, 0)
            if objective(signal, atoms, maps, beta, 0) <= target:
                best = min(best, spent)
                break
            options["MaxMainIter"] = max(4, solver.k // 12)
    return best


def compare(name, signal, atoms, beta):
    coder = ConvSparseCoder(dictionary=atoms, beta=beta, **EXACT).fit([signal])
    origin = atoms.shape[1] // 2
    target, ours = time_ours(coder, signal, lambda z: objective(signal, atoms, z, beta, origin))
    peer = time_sporco(signal, atoms, beta, target)
    print(
        f"{name:28} β={beta:<5} ours {ours:6.3f} s  SPORCO {peer:6.2f} s  {speed_up(peer, ours)}",
        flush=True,
    )
    return peer / ours


def summarise(ratios):
    if np.isfinite(ratios).all() and min(ratios) > 0:
        print(f"least {min(ratios):.1f}, geometric mean {stats.gmean(ratios):.1f}")


def learn_atoms(signals, n_atoms, size):
    coder = ConvSparseCoder(n_atoms, size, beta=0.1, max_iter=20, random_state=0, **EXACT)
    return coder.fit(signals).components_


def images_and_volume(_):
    crop = np.s_[100:260, 150:310]
    tests = {"smooth": photos.astronaut()[crop], "textured": photos.immunohistochemistry()[crop]}
    training = [photo[50:250, 100:300] for photo in (photos.coffee(), photos.chelsea())]
    ratios = []
    for kind, (size, n_atoms) in itertools.product(
        ("grey", "colour"), {5: 32, 8: 64, 12: 36}.items()
    ):
        convert = color.rgb2gray if kind == "grey" else lambda photo: photo / 255
        atoms = learn_atoms([high_pass(convert(photo)) for photo in training], n_atoms, size)
        signals = {name: high_pass(convert(photo)) for name, photo in tests.items()}
        if kind == "grey":
            signals["textured"] = high_pass(photos.grass()[crop] / 255)
        for (name, signal), beta in itertools.product(signals.items(), (0.2, 0.05, 0.01)):
            ratios.append(compare(f"{name} {kind} {size}×{size}", signal, atoms, beta))

    blobs = [photos.binary_blobs(40, 0.15, 3, rng=seed).astype(np.float32) for seed in (0, 1)]
    volumes = [
        (ndimage.gaussian_filter(v, 0.7) - ndimage.gaussian_filter(v, 2))[..., None] for v in blobs
    ]
    ratios.append(compare("volume 5×5×5", volumes[1], learn_atoms(volumes[:1], 16, 5), 0.05))
    summarise(ratios)


def unseen(data):
    """SPORCO's own dictionaries, on photos that had no part in any tuning."""
    ratios, dictionaries = [], sporco.util.convdicts()
    for name, path, size in [
        ("G:12x12x36", "grey/Set12/09.png", 256),
        ("G:8x8x32", "grey/Set12/05.png", 256),
        ("RGB:8x8x3x64", "colour/Set5/bird.png", 144),
    ]:
        [file] = (data / path).parent.glob(f"{Path(path).stem}*")
        atoms = np.moveaxis(dictionaries[name], -1, 0).astype(np.float32)
        atoms = atoms if atoms.ndim == 4 else atoms[..., None]
        atoms /= np.sqrt(np.square(atoms).sum(axis=(1, 2, 3), keepdims=True))
        signal = high_pass(imread(file)[-size:, -size:] / 255)
        ratios += [compare(f"{file.stem} {name}", signal, atoms, b) for b in (0.2, 0.05, 0.01)]
    summarise(ratios)


def prepare_ecg(data, name):
    """Leads less their slow drift. Zeros at the ends make the two boundaries agree."""
    signal = read_ecg(data, name)["signal"][:, :108_000].astype(float)
    return np.pad(signal - ndimage.uniform_filter1d(signal, 601), [(0, 0), (300, 300)])


def recordings(data):
    for name in ("mitbih", "ptb"):
        compare_recording(name, prepare_ecg(data, name))


def compare_recording(name, signal):
    from alphacsc.update_z_multi import update_z_multi
    from alphacsc.utils.dictionary import get_lambda_max

    options = {"positive": True, "baseline": None, "channel_axis": 0}
    atoms = ConvSparseCoder(8, 144, random_state=0, **options).fit([signal]).components_
    beta = 0.1 * get_lambda_max(signal[None], atoms).max()

    def measure(maps, origin=72):
        maps = np.pad(maps, [(0, 0), (0, signal.shape[1] - maps.shape[1])])
        return objective(signal.T, atoms.swapaxes(1, 2), maps, beta, origin)

    coder = ConvSparseCoder(dictionary=atoms, beta=beta, beta_scale="absolute", **options)
    target, ours = time_ours(coder.fit([signal]), signal, measure)

    def solve(tol):
        settings = {"tol": tol, "max_iter": 10**9}
        return update_z_multi(signal[None], atoms, beta, solver="lgcd", solver_kwargs=settings)[0][
            0
        ]

    solve(1.0)
    for tol in 0.3 * 0.6 ** np.arange(20):
        maps, peer = timed(lambda tol=tol: solve(tol))
        if measure(maps, 0) <= target:
            break
    else:
        peer = np.inf
    print(
        f"{name}, {len(signal)} leads: ours {ours:.3f} s  alphacsc {peer:.2f} s  "
        + speed_up(peer, ours)
    )


def threads(_):
    photo = np.tile(photos.camera(), (3, 3))
    batch = np.array([np.roll(photos.camera(), 37 * i, 0)[:256, :256] for i in range(32)])
    coder = ConvSparseCoder(max_iter=10, sparse_output=True, random_state=0).fit([photos.camera()])
    for name, X in (("32 photos of 256²", batch), ("one photo of 1536²", [photo])):
        one, two = (
            timed(lambda X=X, n=n: coder.set_params(n_jobs=n).transform(X), 5)[1] for n in (1, 2)
        )
        print(f"{name}: one thread {one:.2f} s, two {two:.2f} s, {one / two:.2f}×")


if __name__ == "__main__":
    with threadpool_limits(1):
        run_parts(__doc__, images_and_volume, unseen, recordings, threads)
