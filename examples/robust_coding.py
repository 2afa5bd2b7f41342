"""
Coding through outliers
=======================

One value in thirty is a glitch. Squared error spends atoms on them, and Huber's loss does not. The
elastic net shares each event among neighbouring positions.
"""

import matplotlib.pyplot as plt
import numpy as np

from sklearn_csc import ConvSparseCoder

rng = np.random.default_rng(0)
wave = np.sin(np.arange(30) / 2) * np.hanning(30)
clean = np.convolve(rng.random(6000) < 0.012, wave, "same")
x = clean + rng.normal(0, 0.03, 6000) + (rng.random(6000) < 1 / 30) * rng.normal(0, 3, 6000)

cases = {
    "Squared error": {},
    "Huber's loss": {"loss": "huber"},
    "With the elastic net": {"loss": "huber", "l1_ratio": 0.5},
}
_, axes = plt.subplots(3, sharex=True, figsize=(11, 7), layout="constrained")
for ax, (name, options) in zip(axes, cases.items(), strict=True):
    coder = ConvSparseCoder(1, 40, random_state=0, **options).fit([x])
    [fitted], count = coder.reconstruct([x]), np.count_nonzero(coder.encode([x]))
    ax.plot(x[:700], color="0.75")
    ax.plot(fitted[:700])
    ax.set(title=f"{name}: error {np.std(fitted - clean):.2f}, {count} non-zeros", ylim=(-3, 3))
plt.show()
