"""
Blind denoising
===============

Remove photon noise, hot pixels and stripes, with nothing to tune, in two ways: with the shipped
weights, and with a flow that learns from the noisy image alone, as it would from data that is
nothing like a photo.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

from sklearn_csc import GradientFlowDenoiser, denoise, noise_map

rng = np.random.default_rng(0)
photo = load_sample_image("flower.jpg")[60:380, 160:480].mean(axis=-1)
noisy = 4.0 * rng.poisson(photo / 4) + rng.normal(0, 6, (len(photo), 1))
noisy[rng.random(photo.shape) < 0.003] = 400

learner = GradientFlowDenoiser(max_iter=600, random_state=0)
results = {
    "Noisy": noisy,
    "Shipped weights": denoise(noisy),
    "Learned from it alone": learner.fit_transform([noisy])[0],
}

figure, axes = plt.subplots(1, 4, figsize=(15, 4), layout="constrained")
for ax, (name, image) in zip(axes, results.items(), strict=False):
    psnr = 10 * np.log10(255**2 / np.mean((image - photo) ** 2))
    ax.imshow(image, cmap="gray", vmin=0, vmax=255)
    ax.set(title=f"{name}: {psnr:.1f} dB", xticks=[], yticks=[])
figure.colorbar(axes[3].imshow(noise_map(noisy)))
axes[3].set(title="The measured noise level", xticks=[], yticks=[])
plt.show()
