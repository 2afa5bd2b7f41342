"""Slow, independent versions of the operators, built on scipy.ndimage."""

import numpy as np
from scipy import ndimage, signal

MODES = {"zero": "constant", "circular": "wrap", "reflect": "reflect"}


def correlate(sample, atoms, boundary="zero", stride=1):
    """``Dᵀx`` for one ``(C, *spatial)`` sample and ``(K, C, *atom)`` atoms."""
    kept = tuple(slice(None, None, s) for s in np.broadcast_to(stride, sample.ndim - 1))
    mode = MODES[boundary]
    return np.array(
        [
            sum(ndimage.correlate(x, a, mode=mode) for x, a in zip(sample, atom, strict=True))[kept]
            for atom in atoms
        ]
    )


def convolve(maps, atoms, boundary="zero"):
    """``D z`` for one sample's ``(K, *spatial)`` maps."""
    mode = MODES[boundary]
    return np.array(
        [
            sum(ndimage.convolve(z, a, mode=mode) for z, a in zip(maps, channel, strict=True))
            for channel in atoms.swapaxes(0, 1)
        ]
    )


def dense_dictionary(atoms, shape, boundary="zero", stride=1):
    """The matrix D, with a row for each signal entry and a column for each code entry."""
    impulses = np.eye(atoms.shape[1] * np.prod(shape)).reshape(-1, atoms.shape[1], *shape)
    return np.array([correlate(x, atoms, boundary, stride).ravel() for x in impulses])


def soft(values, beta):
    return values - np.clip(values, -beta, beta)


def block_sums(maps):
    """Over blocks of two entries along each spatial axis of ``(K, *spatial)`` maps."""
    for axis in range(1, maps.ndim):
        maps = np.add.reduceat(maps, np.arange(0, maps.shape[axis], 2), axis)
    return maps


def baseline(sample, atom_shape, boundary="zero"):
    """What varies more slowly than an atom in one ``(C, *spatial)`` sample."""

    def smooth(values):
        for axis, size in enumerate(atom_shape, start=1):
            radius = round(size * (1.5 if len(atom_shape) == 1 else 0.75))
            if values.shape[axis] <= 4 * radius:
                values = np.broadcast_to(values.mean(axis, keepdims=True), values.shape)
                continue
            for _ in range(2):
                values = ndimage.uniform_filter1d(values, 2 * radius + 1, axis, mode="wrap")
                if boundary != "circular":
                    inner = values.take(range(radius, values.shape[axis] - radius), axis)
                    widths = [(radius * (a == axis),) * 2 for a in range(values.ndim)]
                    values = np.pad(inner, widths, "reflect", reflect_type="odd")
        return values

    return smooth(sample) + smooth(sample - smooth(sample))


def random_atoms(rng, *shape):
    atoms = rng.standard_normal(shape)
    return (atoms.T / np.linalg.norm(atoms.reshape(len(atoms), -1), axis=1)).T


def psnr(clean, estimate):
    return 10 * np.log10(255**2 / np.mean((np.clip(estimate, 0, 255) - clean.astype(float)) ** 2))


def planted(rng, atoms, n_samples, shape, density=0.005, noise=0.01):
    """Signals ``(n, C, *shape)`` made of the atoms, with their codes."""
    size = (n_samples, len(atoms), *shape)
    codes = (rng.random(size) < density) * rng.uniform(1, 2, size) * rng.choice([-1, 1], size)
    signals = np.array([convolve(maps, atoms) for maps in codes])
    return signals + noise * rng.standard_normal(signals.shape), codes


def recovery(true_atoms, found_atoms):
    """The worst true atom's best correlation with a found one, up to shift and sign."""
    return min(max(abs(signal.correlate(a, b)).max() for b in found_atoms) for a in true_atoms)


def smooth_images(rng, n_samples, *shape):
    """Clean images with flat regions and edges, on 0 to 255."""
    fields = ndimage.gaussian_filter(
        rng.standard_normal((n_samples, *shape)), [0] + [4] * len(shape)
    )
    return 128 + 80 * np.tanh(4 * fields / fields.std())


def directional_derivative(function, point, direction, step=1e-6):
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)
