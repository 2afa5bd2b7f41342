"""
Quick start
===========

Code, classify and denoise the data that scikit-learn ships.
"""

import tempfile

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits, load_sample_image
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_csc import (
    ConvSparseCoder,
    GradientFlowDenoiser,
    LayeredThresholdingTransformer,
    denoise,
)

X, y = load_digits(return_X_y=True)
try:
    photo = load_sample_image("china.jpg").mean(axis=-1, dtype=np.float32)
except ImportError:
    print("Reading scikit-learn's photo needs Pillow, so a sheet of its digits stands in.")
    sheet = X[:256].reshape(16, 16, 8, 8).swapaxes(1, 2).reshape(128, 128)
    photo = ndimage.zoom(sheet * 255 / 16, 4, order=1).astype(np.float32)

# Learn 32 atoms from a raw photo, and code it. One sample is passed as [photo].
coder = ConvSparseCoder(random_state=0).fit([photo])
density = np.count_nonzero(coder.encode([photo])) / photo.size
error = np.std(coder.reconstruct([photo])[0] - photo)
print(f"Coder: {density:.2f} non-zeros a pixel, with an error of {error:.1f} grey levels")

# Pose the deep learning problem: layered thresholding, a linear classifier U, a search over β.
with tempfile.TemporaryDirectory() as cache:
    layers = LayeredThresholdingTransformer(signal_shape=(8, 8), memory=cache, random_state=0)
    search = GridSearchCV(
        make_pipeline(layers, StandardScaler(), RidgeClassifier(alpha=300)),
        {"layeredthresholdingtransformer__beta": [0.05, 0.2, (0.2, 0.6)]},
        cv=StratifiedKFold(3, shuffle=True, random_state=0),
    ).fit(X, y)
(beta,) = search.best_params_.values()
print(f"Pipeline: {search.best_score_:.1%} cross-validated accuracy on digits, at β = {beta}")


def psnr(image):
    return 10 * np.log10(255**2 / np.mean((image - photo) ** 2))


# Denoise with a flow learned from the noisy photo alone, and with the shipped one.
noisy = photo + np.random.default_rng(0).normal(0, 25, photo.shape)
learned = GradientFlowDenoiser(random_state=0).fit_transform([noisy])[0]
print(
    f"Denoiser: PSNR {psnr(noisy):.1f} dB before, {psnr(learned):.1f} dB after learning from the "
    f"noisy photo, {psnr(denoise(noisy)):.1f} dB with the shipped weights"
)
