"""
A learned regulariser
=====================

A tied flow descends one energy, which it learns from the data. Look at that energy's filters and
potentials, then watch it fall as the noise goes.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

from sklearn_csc import GradientFlowDenoiser
from sklearn_csc.plotting import ActivationDisplay, AtomsDisplay, FlowDisplay

training = load_sample_image("china.jpg").mean(axis=-1)
photo = load_sample_image("flower.jpg")[130:290, 240:400].mean(axis=-1)
noisy = photo + np.random.default_rng(0).normal(0, 20, photo.shape)

flow = GradientFlowDenoiser(tied=True, n_steps=4, noise_std=20, max_iter=400, random_state=0)
flow.fit([training])
print("Energy of the noisy and the clean photo:", flow.energy([noisy, photo]).round())

top, bottom = plt.figure(figsize=(13, 6), layout="constrained").subfigures(2, height_ratios=[3, 2])
axes = top.subplots(1, 3)
AtomsDisplay.from_estimator(flow, n_columns=6, ax=axes[0]).ax_.set_title("Filters")
ActivationDisplay.from_estimator(flow, ax=axes[1:])
FlowDisplay.from_estimator(flow, [noisy], ax=bottom.subplots(1, flow.n_steps + 2))
plt.show()
