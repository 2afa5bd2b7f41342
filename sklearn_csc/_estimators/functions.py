"""The one-line functions: denoising or restoring an image, measuring noise, and scoring."""

from functools import partial
from typing import Any

import numpy as np

from .._inputs import parameters as rules
from .._inputs.containers import is_sample_list
from .._inputs.memory import check_fits
from .._inputs.noise import one_level, pooled_levels, read_noise_std
from .._inputs.optics import read_optics
from .._inputs.reading import read_one_image, refuse_unobserved
from .._inputs.results import check_out, gather_pieces
from .._inputs.signals import Signals
from .._models.flow.channels import ChannelFlows
from .._models.flow.running import BatchDenoiser
from .._models.noise.policy import NoisePolicy, level_maps, noise_tiles
from .._models.restoring.restorer import BatchRestorer
from .._ops.arrays import cast_like
from .._ops.pieces import join_pieces
from .denoiser import SHIPPED, shipped_flows
from .denoising import map_restorer
from .jobs import map_batches

_IN_PARTS = "Pass a part of the image at a time."
_NOISE_HALO = 16  # positions over which the brightness is smoothed
_UNIT_GAIN = 0.05  # a psf whose sum is further from 1 changes the unit, which bytes cannot follow


def _read_photo(
    caller: str,
    image: Any,
    noise_std: Any,
    channel_axis: int | None,
    beta: float,
    n_jobs: int | None,
    model: str,
) -> tuple[Signals, BatchDenoiser]:
    rules.check_values(
        {"beta": beta, "n_jobs": n_jobs, "model": model},
        {"beta": rules.NONNEGATIVE, "model": rules.one_of(*SHIPPED)},
    )
    signals = read_one_image(image, channel_axis)
    if signals.rank != 2:
        raise ValueError(
            f"{caller} takes one photo; got shape {np.shape(image)} with "
            f"channel_axis={channel_axis}. Check channel_axis, or use GradientFlowDenoiser for "
            "stacks, recordings and volumes."
        )
    policy = NoisePolicy(read_noise_std(noise_std, signals))
    flows = ChannelFlows(shipped_flows(model, signals.n_channels))
    return signals, BatchDenoiser(flows, policy, beta)


def denoise(
    image: Any,
    noise_std: Any = "auto",
    channel_axis: int | None = None,
    beta: float = 1.0,
    n_jobs: int | None = None,
    model: str = "natural",
) -> np.ndarray:
    """Denoise one image from a camera or a microscope, with the shipped weights.

    Parameters
    ----------
    image : array-like of shape (H, W), (H, W, C) or (C, H, W)
        In any unit, with any number of channels. NaN stays NaN, and does not spread.
    noise_std : float, array-like or "auto", default="auto"
        The level of white noise, in the image's units: one number, one for each channel, or a map
        shaped like the image. ``"auto"`` measures the noise, whatever its kind, and also removes
        hot pixels and stripes.
    channel_axis : int or None, default=None
        The axis of the channels, if there is one.
    beta : float, default=1.0
        The strength, as a multiple of the noise level.
    n_jobs : int or None, default=None
        Threads, as in joblib.
    model : {"natural", "fast"}, default="natural"
        The shipped weights to use. The fast ones do a third of the work, and are a little worse.

    Returns
    -------
    denoised : ndarray
        Of the image's shape. Floats and 8-bit integers keep their dtype. Wider integers are
        measurements, and come back as floats.
    """
    signals, denoiser = _read_photo("denoise", image, noise_std, channel_axis, beta, n_jobs, model)
    photo = signals.take([0])
    check_fits(photo.shape, signals.dtype, _IN_PARTS)
    restorer = BatchRestorer(denoiser, read_optics(None, signals))
    pieces, results = map_restorer(BatchRestorer.denoise_piece, restorer, signals, n_jobs)
    denoised = cast_like(join_pieces(pieces, results), photo)
    if photo.dtype.kind == "f":
        denoised[np.isnan(photo)] = np.nan
    return signals.gather([denoised])[0]


def restore(
    image: Any,
    psf: Any = None,
    upsample: int = 1,
    noise_std: Any = "auto",
    channel_axis: int | None = None,
    beta: float = 1.0,
    n_jobs: int | None = None,
    model: str = "natural",
    verbose: int = 0,
) -> np.ndarray:
    """Deblur, enlarge and fill one image in one solve, with the shipped weights.

    The image is taken to be a scene that was convolved with ``psf``, averaged over blocks of
    ``upsample``, and given noise, and whose NaN are missing. The scene goes on past the frame.

    Parameters
    ----------
    image : array-like of shape (H, W), (H, W, C) or (C, H, W)
        In any unit, with any number of channels. NaN and masked entries are filled.
    psf : array-like of shape (h, w) or None, default=None
        The blur of each channel on the result's grid, as `scipy.ndimage.convolve` takes it.
    upsample : int, default=1
        The result has this many pixels for each of the image's, along both axes.
    noise_std : float, array-like or "auto", default="auto"
        As in `denoise`, for the image as it is given. Pass 0 if it has no noise.
    channel_axis : int or None, default=None
        The axis of the channels, if there is one.
    beta : float, default=1.0
        The strength, as a multiple of the noise level. Raise it if ``psf`` is only roughly right.
    n_jobs : int or None, default=None
        Threads, as in joblib.
    model : {"natural", "fast"}, default="natural"
        The shipped weights to use. The fast ones do a third of the work, and are a little worse.
    verbose : int, default=0
        Show a progress bar.

    Returns
    -------
    restored : ndarray
        In the dtype that `denoise` gives; in floats if ``psf`` does not sum to about 1.
    """
    options = {"upsample": upsample, "verbose": verbose}
    rules.check_values(options, {"upsample": rules.COUNT})
    signals, denoiser = _read_photo("restore", image, noise_std, channel_axis, beta, n_jobs, model)
    photo = signals.take([0])
    check_fits((*photo.shape, int(upsample), int(upsample)), signals.dtype, _IN_PARTS)
    optics = read_optics(psf, signals, upsample)
    refuse_unobserved(signals, or_channel=True)
    restorer = BatchRestorer(denoiser, optics)
    pieces, results = map_restorer(BatchRestorer.restore_piece, restorer, signals, n_jobs, verbose)
    scene = join_pieces(pieces, (states[0] for states in results))
    keeps_dtype = abs(optics.gain - 1) < _UNIT_GAIN
    return signals.gather([cast_like(scene, photo) if keeps_dtype else scene])[0]


def estimate_noise(image: Any, channel_axis: int | None = None) -> float:
    """Estimate the standard deviation of the noise in one signal, image or volume.

    The estimate includes noise that demosaicing, resizing or compression has blurred, and leaves
    out hot pixels, stripes, masks and NaN. Where the level varies, this is the typical value of
    `noise_map`.

    Parameters
    ----------
    image : array-like
        One sample, with 1 to 3 spatial axes.
    channel_axis : int or None, default=None
        The axis of the channels, if there is one.

    Returns
    -------
    noise_std : float
        In the data's units; the root mean square over channels.
    """
    return one_level(pooled_levels(read_one_image(image, channel_axis), "auto"))


def noise_map(image: Any, channel_axis: int | None = None) -> np.ndarray:
    """Estimate the standard deviation of the noise at each position.

    The level may follow the brightness, as photon noise does, and the position. It is zero in
    masked and saturated regions. A sample of fewer than 2,048 positions gets one level.

    Parameters
    ----------
    image : array-like
        One sample, with 1 to 3 spatial axes.
    channel_axis : int or None, default=None
        The axis of the channels, if there is one.

    Returns
    -------
    noise_std : ndarray
        Floats in the image's shape and units.
    """
    signals, policy = read_one_image(image, channel_axis), NoisePolicy(None)
    check_out(None, signals)
    pieces = signals.batches().pieces(partial(noise_tiles, halos=_NOISE_HALO, multiple=16))
    pieces = signals.surveyed(pieces, policy.survey, partial(map_batches, n_jobs=1))
    maps = (
        piece.kept(level_maps(policy.assess_piece(piece)[1], piece.tile.shape, signals.dtype))
        for piece in pieces
    )
    return gather_pieces(signals, pieces, maps)[0]


def psnr_scorer(estimator: Any, X: Any, y: Any) -> float:
    """The mean peak signal-to-noise ratio of ``estimator.transform(X)``, for ``scoring=``.

    Parameters
    ----------
    estimator : fitted transformer
        A denoiser, or a Pipeline that ends in one.
    X : array-like or list of arrays
        Noisy samples.
    y : array-like or list of arrays
        The clean samples. The peak is 255 for uint8, and otherwise the range of all of ``y``.

    Returns
    -------
    psnr : float
        In decibels. Higher is better.
    """
    results = estimator.transform(X)
    results, clean = (
        [np.asarray(sample) for sample in (data if is_sample_list(data) else np.asarray(data))]
        for data in (results, y)
    )
    if [sample.shape for sample in results] != [sample.shape for sample in clean]:
        raise ValueError("y must hold one clean sample of the same shape for each sample of X.")
    peak = max(float(x.max()) for x in clean) - min(float(x.min()) for x in clean)
    peak = 255.0 if clean[0].dtype == np.uint8 else peak or 1.0
    errors = [np.mean((x.astype(float) - u) ** 2) for x, u in zip(clean, results, strict=True)]
    return float(-10 * np.log10(np.maximum(np.divide(errors, peak**2), 1e-30)).mean())
