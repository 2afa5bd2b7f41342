"""
Restoring a photo
=================

Undo camera shake, fill scratches, and enlarge, with no setting but what happened to the photo.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy import ndimage
from sklearn.datasets import load_sample_image

from sklearn_csc import restore

rng = np.random.default_rng(0)
photo = load_sample_image("china.jpg")[110:302, 90:282] / 255
shake = np.zeros((13, 13))
shake[np.arange(13), np.rint(6 + 4 * np.sin(np.arange(13) / 3)).astype(int)] = 1 / 13
blurred = ndimage.convolve(photo, shake, axes=(0, 1)) + rng.normal(0, 0.01, photo.shape)
rows, columns = np.indices(photo.shape[:2])
scratched = np.where(((rows + 2 * columns) % 41 < 5)[..., None], np.nan, photo)
small = photo.reshape(96, 2, 96, 2, 3).mean(axis=(1, 3))

cases = {
    "Shaken": (blurred, {"psf": shake}),
    "Scratched": (scratched, {}),
    "Small": (small, {"upsample": 2}),
}
_, axes = plt.subplots(2, 3, figsize=(12, 8), layout="constrained")
for pair, (name, (image, known)) in zip(axes.T, cases.items(), strict=True):
    restored = restore(image, channel_axis=-1, **known)
    titles = name, f"Restored: {-10 * np.log10(np.mean((restored - photo) ** 2)):.1f} dB"
    for ax, shown, title in zip(pair, (image, restored), titles, strict=True):
        ax.imshow(np.nan_to_num(shown).clip(0, 1), interpolation="nearest")
        ax.set(title=title, xticks=[], yticks=[])
plt.show()
