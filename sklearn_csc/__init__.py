"""Convolutional sparse coding on the CPU, as scikit-learn estimators."""

from . import datasets, plotting, theory
from ._estimators.classifier import LayeredThresholdingClassifier
from ._estimators.coder import ConvSparseCoder
from ._estimators.denoiser import GradientFlowDenoiser
from ._estimators.functions import denoise, estimate_noise, noise_map, psnr_scorer, restore
from ._estimators.layered import LayeredThresholdingTransformer
from ._estimators.patch_denoiser import PatchDenoiser
from ._estimators.storage import load, save

__all__ = [
    "ConvSparseCoder",
    "GradientFlowDenoiser",
    "LayeredThresholdingClassifier",
    "LayeredThresholdingTransformer",
    "PatchDenoiser",
    "datasets",
    "denoise",
    "estimate_noise",
    "load",
    "noise_map",
    "plotting",
    "psnr_scorer",
    "restore",
    "save",
    "theory",
]
