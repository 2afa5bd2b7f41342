"""Draw overview.png, the README's picture. Needs the ``plot`` extra and scikit-image.

The photo is scikit-image's ``astronaut``, by NASA and in the public domain.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image
from skimage import color, data

from sklearn_csc import ConvSparseCoder, GradientFlowDenoiser
from sklearn_csc.plotting import AtomsDisplay, BeforeAfterDisplay, EventsDisplay

rng = np.random.default_rng(0)
photo = color.rgb2gray(data.astronaut())
noisy = photo + rng.normal(0, 0.1, photo.shape)

t = np.linspace(-3, 3, 41)
waveforms = [(1 - 2 * t**2) * np.exp(-(t**2)), np.cos(6 * t) * np.exp(-(t**2) / 2)]
spikes = np.zeros((2, 16_000))
spikes[rng.integers(2, size=150), np.cumsum(rng.integers(60, 140, size=150))] = 1
recording = sum(np.convolve(*pair, "same") for pair in zip(spikes, waveforms, strict=True))
recording += rng.normal(0, 0.08, len(recording)) + np.sin(np.arange(len(recording)) / 250) / 2

figure = plt.figure(figsize=(9, 5.2), layout="constrained")
axes = figure.subplot_mosaic("abc;ddd", height_ratios=[2, 1])
coder = ConvSparseCoder(36, 10, random_state=0).fit([photo])
AtomsDisplay.from_estimator(coder, ax=axes["a"])
denoiser = GradientFlowDenoiser(random_state=0).fit([noisy])
face, pair = noisy[10:266, 100:356], [axes["b"], axes["c"]]
BeforeAfterDisplay.from_estimator(denoiser, [face], difference=False, ax=pair)
coder = ConvSparseCoder(2, 48, beta=0.2, random_state=0).fit([recording])
EventsDisplay.from_estimator(coder, [recording[:1200]], ax=axes["d"])
axes["d"].set(xticks=[], yticks=[], xlabel="")
titles = "Learned atoms", "Noisy", "Denoised, with no clean data", "Events found in a recording"
for name, title in zip("abcd", titles, strict=True):
    axes[name].set_title(title)

# A palette keeps the file small.
figure.canvas.draw()
picture = Image.fromarray(np.asarray(figure.canvas.buffer_rgba())).convert("RGB")
picture = picture.quantize(96, Image.Quantize.MAXCOVERAGE)
picture.save(Path(__file__).with_name("overview.png"), optimize=True)
