"""One-line denoising of a photo, and scoring against clean ones."""

from functools import partial
from typing import Any

import numpy as np

from .._inputs import parameters as rules
from .._inputs.memory import allocate
from .._inputs.signals import is_sample_list
from .._models.flow.channels import plan_channels
from .._models.flow.running import last_iterates
from .._models.noise.policy import NoisePolicy
from .._ops.threads import thread_runner
from .denoiser import shipped_flows
from .jobs import count_threads
from .noise_levels import read_noise_std, read_one_image

_MAX_ROUNDING_BIAS = 0.005  # of a channel's mean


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
    channel_axis : {None, 0, -1}, default=None
        The axis of the channels, if there is one.
    beta : float, default=1.0
        The strength, as a multiple of the noise level.
    n_jobs : int or None, default=None
        Threads, as in joblib.
    model : {"natural"}, default="natural"
        The shipped weights to use.

    Returns
    -------
    denoised : ndarray
        Of the image's shape. Floats and 8-bit integers keep their dtype. Wider integers are
        measurements, and come back as floats.
    """
    rules.check_values(
        {"beta": beta, "n_jobs": n_jobs, "model": model},
        {"beta": rules.NONNEGATIVE, "model": rules.one_of("natural")},
    )
    signals = read_one_image(image, channel_axis)
    if signals.rank != 2:
        raise ValueError(
            f"denoise takes one photo; got shape {np.shape(image)} with "
            f"channel_axis={channel_axis}. Check channel_axis, or use GradientFlowDenoiser for "
            "stacks, recordings and volumes."
        )
    photo, policy = signals.stacks[0], NoisePolicy(read_noise_std(noise_std, signals))
    allocate(photo.shape, signals.dtype, "Pass a part of the image at a time.")
    make_plan = partial(plan_channels, shipped_flows(signals.n_channels))
    with thread_runner(count_threads(n_jobs)) as run:
        [denoised] = last_iterates(make_plan, policy, photo, beta, 1, run)
    if photo.dtype.kind == "f":
        largest = np.finfo(photo.dtype).max
        denoised = np.clip(denoised, -largest, largest, out=denoised).astype(
            photo.dtype, copy=False
        )
        denoised[np.isnan(photo)] = np.nan
    elif photo.dtype.itemsize == 1:
        denoised = np.stack([_to_bytes(plane, photo.dtype) for plane in denoised[0]])[None]
    return signals.gather([denoised])[0]


def _to_bytes(plane: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round, but keep the mean: plain rounding would turn 0.3 photons a pixel into none."""
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    mean = np.clip(plane, low, high, out=plane).mean(dtype=float)
    rounded = np.rint(plane)
    if dtype.kind != "b" and abs(rounded.mean(dtype=float) - mean) > _MAX_ROUNDING_BIAS * abs(mean):
        # Each pixel passes its rounding error on to the next.
        sums = np.floor(np.cumsum(plane, dtype=float) + 0.5)
        rounded = np.diff(sums, prepend=0).reshape(plane.shape)
    return rounded.astype(dtype)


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
