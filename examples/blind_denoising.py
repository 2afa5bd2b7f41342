"""Blind denoising

Remove noise of an unknown level in two ways: with the shipped weights, and with a flow that learns
from the noisy photo alone, as it would from data that is nothing like a photo.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

from sklearn_csc import GradientFlowDenoiser, denoise, estimate_noise

photo = load_sample_image("flower.jpg")[60:380, 160:480].mean(axis=-1)
noisy = photo + np.random.default_rng(0).normal(0, 20, photo.shape)
print(f"The noise is estimated at {estimate_noise(noisy):.1f}, and is 20")

results = {
    "Noisy": noisy,
    "Shipped weights": denoise(noisy),
    "Learned from the noisy photo": GradientFlowDenoiser(random_state=0).fit_transform([noisy])[0],
}

_, axes = plt.subplots(1, 3, figsize=(12, 4.3), layout="constrained")
for ax, (name, image) in zip(axes, results.items(), strict=True):
    psnr = 10 * np.log10(255**2 / np.mean((image - photo) ** 2))
    ax.imshow(image, cmap="gray", vmin=0, vmax=255)
    ax.set(title=f"{name}: {psnr:.1f} dB", xticks=[], yticks=[])
plt.show()
