"""
Atoms of a photo
================

Learn small colour atoms from one raw photo, and see where they are used and what they rebuild.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

from sklearn_csc import ConvSparseCoder
from sklearn_csc.plotting import AtomsDisplay, BeforeAfterDisplay, CodesDisplay, ObjectiveDisplay

photo = load_sample_image("china.jpg")[40:296, 60:380]

# Axis 0 of X counts samples, so one photo is a list of one.
coder = ConvSparseCoder(n_components=36, atom_size=8, channel_axis=-1, random_state=0).fit([photo])
codes = coder.encode([photo])
print(f"{np.count_nonzero(codes):,} non-zeros stand for the detail in {photo.size:,} values")

_, (top, bottom) = plt.subplots(2, 3, figsize=(12, 7), layout="constrained")
AtomsDisplay.from_estimator(coder, ax=top[0]).ax_.set_title("Atoms")
CodesDisplay.from_estimator(coder, [photo], max_marks=500, ax=top[1])
top[1].set_title("The 500 strongest codes")
ObjectiveDisplay.from_estimator(coder, ax=top[2])
BeforeAfterDisplay.from_estimator(coder, [photo], ax=bottom)
plt.show()
