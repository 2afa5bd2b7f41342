"""Draw overview.png, the README's picture. Needs the ``plot`` extra and scikit-image.

    python make_overview.py DATA

DATA is laid out as the benchmarks page describes. The frame is from the Fluorescence Microscopy
Denoising data (Zhang et al. 2019), the ECG is record 119 of the MIT-BIH Arrhythmia Database (Moody
and Mark), and the atoms are those of scikit-image's ``astronaut``, by NASA.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image
from skimage import color, data

from sklearn_csc import ConvSparseCoder, GradientFlowDenoiser
from sklearn_csc.plotting import AtomsDisplay, BeforeAfterDisplay, EventsDisplay

folder = Path(sys.argv[1])
frame = np.asarray(Image.open(folder / "real/fmd/noisy/twophoton_bpae_r_1.png"), float)
recording = np.load(folder / "ecg/records/119.npz")["signal"][0]

figure = plt.figure(figsize=(9, 5.2), layout="constrained")
axes = figure.subplot_mosaic("bca;ddd", height_ratios=[2, 1])
denoiser, part = GradientFlowDenoiser(model="natural").fit([frame]), frame[130:330, 130:330]
BeforeAfterDisplay.from_estimator(denoiser, [part], difference=False, ax=[axes["b"], axes["c"]])
coder = ConvSparseCoder(36, 10, random_state=0).fit([color.rgb2gray(data.astronaut())])
AtomsDisplay.from_estimator(coder, ax=axes["a"])
coder = ConvSparseCoder(random_state=0).fit([recording])
EventsDisplay.from_estimator(coder, [recording[:4400]], ax=axes["d"])
axes["d"].set(xticks=[], yticks=[], xlabel="")
titles = "Atoms of a photo", "One two-photon frame", "Denoised, blind", "Kinds of beat in a raw ECG"
for name, title in zip("abcd", titles, strict=True):
    axes[name].set_title(title)

# A palette keeps the file small.
figure.canvas.draw()
picture = Image.fromarray(np.asarray(figure.canvas.buffer_rgba())).convert("RGB")
picture = picture.quantize(96, Image.Quantize.MAXCOVERAGE)
picture.save(Path(__file__).with_name("overview.png"), optimize=True)
