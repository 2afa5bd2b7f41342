"""
Filling gaps
============

Half of a photo's pixels are lost. NaN marks them, atoms are learned from the rest, and
`reconstruct` fills them in. For photos, `restore` does better still.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

from sklearn_csc import ConvSparseCoder
from sklearn_csc.plotting import AtomsDisplay, BeforeAfterDisplay

photo = load_sample_image("flower.jpg")[120:312, 220:412].mean(axis=-1)
lost = np.random.default_rng(0).random(photo.shape) < 0.5
damaged = np.where(lost, np.nan, photo)

coder = ConvSparseCoder(n_components=25, nan_policy="omit", random_state=0)
filled = np.where(lost, coder.fit([damaged]).reconstruct([damaged])[0], damaged)
error = np.sqrt(np.mean((filled - photo)[lost] ** 2))
print(f"The lost pixels spread by {photo[lost].std():.1f} and are restored to within {error:.1f}")

_, axes = plt.subplots(1, 3, figsize=(12, 4.3), layout="constrained")
BeforeAfterDisplay(damaged, filled).plot(axes[:2], difference=False)
AtomsDisplay.from_estimator(coder, ax=axes[2]).ax_.set_title("Atoms from the damaged photo")
plt.show()
