"""Fitting what goes with a network's features: the channels' scales, and mixtures of summaries."""

import numpy as np

from ..._models.layered.intake import Intake
from ..._models.layered.summaries import N_MAIN, RESOLUTION, Summaries, measure, to_ranks
from ..._ops.geometry import Shape

SUMMARY_POSITIONS = 1 << 20
_N_KNOTS = 17
_MIXED = 3  # ranks in a mixture
_MAIN_ODDS = 4  # that level or loudness is among them, beside any other summary
_THRESHOLD_QUANTILES = 0.1, 0.85  # a mixture that is seldom active would be standardised wildly
_LEAST_SHARE = 0.04  # of the mixtures, which samples that were normalised already still get
_RAW_SPREAD = 0.3  # of level or loudness, beside the usual loudness: such data gets all mixtures


def _usual(loudness: np.ndarray) -> np.ndarray:
    """Each channel's median over the samples in which it moves. A still one gets the others'."""
    medians = np.ma.median(np.ma.masked_less_equal(loudness, 0), axis=0)
    return np.ma.filled(medians, medians.max() if medians.count() else 1.0)


def fit_summaries(
    intake: Intake, batches: list[np.ndarray], shapes: list[Shape], most: int, seed: int
) -> tuple[np.ndarray, Summaries]:
    """The channels' scales, and summaries with up to ``most`` mixtures, from raw overviews."""
    rng = np.random.default_rng(seed)
    loudness = [intake.regions(batch).loudness() for batch in batches]
    scales = _usual(np.vstack(loudness))
    parts = zip(batches, loudness, shapes, strict=True)
    measured = np.vstack([measure(x, own / scales, scales, shape[2:]) for x, own, shape in parts])
    knots = np.quantile(measured, np.linspace(0, 1, _N_KNOTS), axis=0)
    is_live = knots[-1] - knots[0] > 10 * RESOLUTION
    is_live[-1, 1:] = False  # all channels share the sample's size
    rawness = np.clip(measured[:, :N_MAIN].std(axis=0).max() / _RAW_SPREAD, _LEAST_SHARE, 1)
    shape = (_MIXED, round(most * rawness) if is_live.any() else 0)
    odds = is_live * np.where(np.arange(len(is_live)) < N_MAIN, _MAIN_ODDS, 1)[:, None]
    picks = rng.choice(odds.size, shape, p=odds.ravel() / odds.sum() if odds.any() else None)
    weights = rng.standard_normal(shape)
    mixed = np.einsum("nmf,mf->nf", to_ranks(measured, knots)[:, picks], weights)
    spreads = mixed.std(axis=0) + RESOLUTION
    places = (rng.uniform(*_THRESHOLD_QUANTILES, shape[1]) * (len(mixed) - 1)).astype(int)
    thresholds = np.take_along_axis(np.sort(mixed, axis=0), places[None], 0)[0] / spreads
    return scales, Summaries(knots, picks, weights / spreads, thresholds)
