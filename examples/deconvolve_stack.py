"""
Deconvolving a stack
====================

A microscope blurs most along its axis, and counts few photons. The flow learns from the blurred
stack alone.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy import ndimage

from sklearn_csc import GradientFlowDenoiser

rng = np.random.default_rng(0)
field = ndimage.gaussian_filter(rng.standard_normal((40, 64, 64)), 4)
cells = 5 + 60 * (field > field.std() / 2) + 90 * (abs(field / field.std() - 0.5) < 0.2)
places = np.indices((13, 7, 7)).T - (6, 3, 3)
psf = np.exp(-np.square(places / (2, 1, 1)).sum(axis=-1) / 2).T
psf /= psf.sum()
counts = rng.poisson(ndimage.convolve(cells / 1.0, psf))

[restored] = GradientFlowDenoiser(psf=psf, random_state=0).fit_transform([counts])

_, axes = plt.subplots(1, 3, figsize=(13, 3.3), layout="constrained")
for ax, name, stack in zip(
    axes, ("Truth", "Counts", "Restored"), (cells, counts, restored), strict=True
):
    ax.imshow(stack[:, 32], cmap="magma", vmin=0, vmax=160)
    ax.set(title=f"{name}: error {np.std(stack - cells):.1f}", xlabel="x", ylabel="z")
plt.show()
