"""
Patch-based denoising
=====================

Approximate every overlapping patch and average the results. The default learns its dictionary with
SPAMS, an optional extra; scikit-learn's dictionary learners fit in the same place.
"""

from importlib.util import find_spec

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image
from sklearn.decomposition import MiniBatchDictionaryLearning

from sklearn_csc import PatchDenoiser, psnr_scorer
from sklearn_csc.plotting import AtomsDisplay, BeforeAfterDisplay

photo = load_sample_image("china.jpg")[60:260, 100:300, 1]
noisy = photo + np.random.default_rng(0).normal(0, 25, photo.shape)

# The learner sees patches in units of the noise, so its penalties are multiples of the noise.
learner = MiniBatchDictionaryLearning(
    100, alpha=3, max_iter=2, transform_algorithm="lasso_lars", transform_alpha=1.5
)
models = {"scikit-learn": PatchDenoiser(learner, stride=3, random_state=0)}
if find_spec("spams"):
    models["SPAMS"] = PatchDenoiser(random_state=0)

size = (12, 4.2 * len(models))
_, rows = plt.subplots(len(models), 3, figsize=size, squeeze=False, layout="constrained")
for axes, (name, model) in zip(rows, models.items(), strict=True):
    model.fit([noisy])
    BeforeAfterDisplay.from_estimator(model, [noisy], difference=False, ax=axes[:2])
    axes[1].set_title(f"{name}: {psnr_scorer(model, [noisy], [photo]):.1f} dB")
    AtomsDisplay.from_estimator(model, max_atoms=100, ax=axes[2]).ax_.set_title("Atoms")
plt.show()
