"""One-line denoising of a photo, and scoring against clean ones."""

from typing import Any

import numpy as np

from .._inputs.signals import channels_back, is_sample_list
from .denoiser import GradientFlowDenoiser
from .noise_levels import read_one_image


def denoise(
    image: Any,
    noise_std: float | str = "auto",
    channel_axis: int | None = None,
    beta: float = 1.0,
    n_jobs: int | None = None,
) -> np.ndarray:
    """Denoise one grey or colour photo with the shipped weights.

    Parameters
    ----------
    image : array-like of shape (H, W), (H, W, C) or (C, H, W)
        In any unit. A second or fourth channel is alpha, and passes through.
    noise_std : float or "auto", default="auto"
        The level of white noise, in the photo's units. ``"auto"`` estimates its level and spectrum.
    channel_axis : {None, 0, -1}, default=None
        The axis of the channels, if there is one.
    beta : float, default=1.0
        The strength, as a multiple of the noise level.
    n_jobs : int or None, default=None
        Threads, as in joblib.

    Returns
    -------
    denoised : ndarray
        Of the photo's shape and dtype. Integers are rounded and clipped.
    """
    signals = read_one_image(image, channel_axis)
    photo = signals.stacks[0]
    if signals.rank != 2 or signals.n_channels > 4:
        raise ValueError(
            f"denoise takes one photo with up to 4 channels; got shape {np.shape(image)} with "
            f"channel_axis={channel_axis}. Check channel_axis, or use GradientFlowDenoiser for "
            "stacks, recordings and volumes."
        )
    colours = photo[:, : 3 if signals.n_channels >= 3 else 1]
    model = GradientFlowDenoiser(
        model="natural", noise_std=noise_std, beta=beta, channel_axis=0, n_jobs=n_jobs
    )
    # With no level from fit, the photo's own estimate is used, and is made only once.
    model.fit(np.zeros((1, colours.shape[1], 1, 1))).set_output(transform="default")
    denoised = model.transform(list(colours))[0]
    if photo.dtype.kind != "f":
        low, high = (0, 1) if photo.dtype == bool else _integer_range(photo.dtype)
        np.clip(np.rint(denoised, out=denoised), low, high, out=denoised)
    result = np.empty_like(photo)
    result[0, : len(denoised)], result[0, len(denoised) :] = denoised, photo[0, len(denoised) :]
    return np.ascontiguousarray(channels_back(result, signals.channel_axis)[0])


def _integer_range(dtype: np.dtype) -> tuple[float, float]:
    limits = np.iinfo(dtype)
    return limits.min, np.floor(np.nextafter(limits.max + 1.0, 0))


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
