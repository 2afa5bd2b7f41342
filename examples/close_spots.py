"""
Spots closer than their width
=============================

With a known point-spread function and positive codes, pairs that look like one spot come apart.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy import ndimage

from sklearn_csc import ConvSparseCoder

psf = np.outer(*[np.exp(-(np.arange(-6, 7) ** 2) / 8)] * 2)  # 4.7 wide at half its height
stars = np.zeros((32, 96))
for column, distance in zip(range(10, 96, 24), (0, 3, 4, 6), strict=True):
    stars[16, [column, column + distance]] = 800
frame = np.random.default_rng(0).poisson(20 + ndimage.convolve(stars, psf))

coder = ConvSparseCoder(dictionary=[[[1]]], psf=psf, positive=True, beta=0.02).fit([frame])
events = coder.find_events([frame])

_, axes = plt.subplots(2, figsize=(9, 6.5), layout="constrained")
axes[0].imshow(frame, cmap="gray")
axes[0].plot(*events.location.T[::-1], "r+")
axes[0].set_title("The frame, and its events")
axes[1].imshow(coder.decode(coder.encode([frame]))[0], cmap="gray")
axes[1].set_title("The sharp image of its codes")
plt.show()
