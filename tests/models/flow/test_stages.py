"""The flow and its guide, against plain NumPy and SciPy. Arrays hold one sample."""

import numpy as np
import pytest
from numpy.polynomial.polynomial import polyval
from numpy.testing import assert_allclose
from reference import block_sums, correlate
from scipy import ndimage, signal
from skimage import data

from sklearn_csc import GradientFlowDenoiser, denoise
from sklearn_csc._models.noise.model import measure_noise

SMOOTHING = np.outer([0, 1, 3, 3, 1], [0, 1, 3, 3, 1])[None, None] / 32


def correlate_back(maps, atoms):
    """The adjoint of `correlate` with mirrored edges."""
    wide = [
        sum(map(signal.fftconvolve, maps, channel, strict=True)) for channel in atoms.swapaxes(0, 1)
    ]
    axes = zip(maps.shape[1:], atoms.shape[2:], strict=True)
    sources = [np.pad(np.arange(n), (k // 2, (k - 1) // 2), "symmetric") for n, k in axes]
    folded = np.zeros((len(wide), *maps.shape[1:]))
    np.add.at(folded, (slice(None), *np.ix_(*sources)), wide)
    return folded


def field(state, bank, step, a=1, b=1):
    """``Wᵀψ′(Wu)``, where each activation acts on a pool of squared responses."""
    filters, mixing, polynomials = (bank[key][step] for key in ("filters", "mixing", "polynomials"))
    responses = correlate(state, filters.astype(float), "reflect")
    v = (1 + a * np.tensordot(mixing, responses**2, 1)) ** -0.5
    heights = b * v * np.array(list(map(polyval, 2 * v - 1, polynomials, strict=True)))
    return correlate_back(responses * np.tensordot(mixing.T, heights, 1), filters.astype(float))


def means(maps):
    return block_sums(maps) / block_sums(np.ones_like(maps))


def doubled(maps, like):
    return maps.repeat(2, -2).repeat(2, -1)[..., : like.shape[1], : like.shape[2]]


def scales_of(image, count):
    scales = [image]
    while len(scales) < count:
        scales.append(np.vstack([correlate(x[None], SMOOTHING, "reflect", 2) for x in scales[-1]]))
    return scales


def refined(coarse, like):
    spread = np.zeros_like(like)
    spread[:, ::2, ::2] = coarse
    return np.vstack([correlate_back(plane[None], SMOOTHING) for plane in spread])


def guide_controls(guide, noisy, variance, cues):
    """For each scale, the controls of all steps and the precision, at its own resolution."""

    def layer(inputs, level, name):
        thresholds = level[f"{name}_thresholds"][:, None, None]
        return np.maximum(correlate(inputs, level[name]) - thresholds, 0)

    scales, down, precisions, controls = scales_of(noisy, len(guide)), [], [], []
    for level, scale in zip(guide, scales, strict=True):
        precisions.append(1 / variance)
        energies = means(correlate(scale, level["probes"], "reflect") ** 2) / variance
        inputs = np.log(np.minimum(energies + 0.05, 1e5)) / 2
        *weights, by_precision = level["cue_weights"].T[..., None, None]
        inputs += by_precision * np.log(np.minimum(1 / variance, 20)) / 2
        inputs += 0 if cues is None else np.tensordot(cues, weights, 1)
        down.append(layer(np.vstack([inputs, *map(means, down[-1:])]), level, "down"))
        variance = means(variance)
    up = None
    for level, scale, own, precision in list(zip(guide, scales, down, precisions, strict=True))[
        ::-1
    ]:
        up = layer(own if up is None else own + doubled(up, own), level, "up")
        logs = np.tensordot(level["head"][..., 0, 0], up, 1) + level["head_offsets"][:, None, None]
        controls.insert(0, (doubled(np.exp(logs.clip(-5, 5)), scale), doubled(precision, scale)))
    return controls


def run_flow(weights, noisy, variance, cues):
    banks, state = weights["banks"], noisy
    controls = guide_controls(weights["guide"], noisy, variance, cues)
    for step, pull in enumerate(weights["data_weights"]):
        gradient, parts = None, zip(banks, scales_of(state, len(banks)), controls, strict=True)
        for bank, scale, (heads, precision) in list(parts)[::-1]:
            a, b = heads.reshape(len(bank["filters"]), 2, -1, *scale.shape[1:])[step]
            coarser = 0 if gradient is None else refined(gradient, scale)
            gradient = field(scale, bank, step, a * precision, b) + coarser
        state = state - gradient - pull * (state - noisy)
    return state


@pytest.mark.parametrize("shape", [(40,), (13, 10), (5, 6, 7)])
def test_the_learned_activation_acts_on_pools_of_squared_responses(shape, rng):
    X = 3 * rng.standard_normal((1, 2, *shape))
    options = {"n_groups": 2, "noise_std": 1, "channel_axis": 0, "max_iter": 1}
    model = GradientFlowDenoiser(5, 3, random_state=0, **options).fit(X)
    model.mixing_ = rng.random(model.mixing_.shape) / 4
    model.polynomials_ = rng.standard_normal(model.polynomials_.shape)
    bank = {"filters": model.components_, "mixing": model.mixing_}
    expected = field(X[0], bank | {"polynomials": model.polynomials_}, 1)
    assert_allclose(model.energy_gradient(X, 1)[0], expected, atol=1e-6)


@pytest.mark.parametrize("name", ["grey", "colour", "grey_blind", "colour_blind"])
def test_the_shipped_weights_give_what_the_formula_gives(name, rng):
    clean = data.astronaut()[90:137, 180:226].transpose(2, 0, 1)[: 1 if "grey" in name else 3]
    if "blind" in name:
        grain = ndimage.gaussian_filter(rng.normal(0, 30, clean.shape), 0.7, axes=(1, 2))
        noisy, given = clean + grain, "auto"
        [std], [traits] = measure_noise(noisy[None])
        variance, cues = traits.variance, traits.cues
        variance = np.ones((1, 24, 23)) if variance is None else variance.mean(0, keepdims=True)
    else:
        given = np.linspace(10, 25, 46) * np.ones(clean.shape)
        noisy, std, cues = clean + rng.normal(0, given), np.median(given, (1, 2)), None
        variance = means((given[:1] / std[0]) ** 2)
    weights = GradientFlowDenoiser(model="natural", channel_axis=0).fit([noisy]).shipped_[name]
    mean, unit = noisy.mean((1, 2), keepdims=True), std[:, None, None]
    expected = mean + unit * run_flow(weights, (noisy - mean) / unit, variance, cues)
    assert_allclose(denoise(noisy, given, 0), expected, atol=0.01)
