"""
Events in a recording
=====================

Two waveforms recur in a noisy recording with drift and hum. Learn their number, size and shapes,
and find each occurrence, with no templates and no filtering beforehand.
"""

import matplotlib.pyplot as plt
import numpy as np

from sklearn_csc import ConvSparseCoder
from sklearn_csc.plotting import AtomsDisplay, EventsDisplay

rng = np.random.default_rng(0)
t = np.linspace(-3, 3, 41)
waveforms = [(1 - 2 * t**2) * np.exp(-(t**2)), np.cos(6 * t) * np.exp(-(t**2) / 2)]
times = np.cumsum(rng.integers(60, 160, size=200))
recording = rng.normal(0, 0.1, times[-1] + 100)
clock = np.arange(len(recording))
recording += 5 + np.sin(clock / 400) + 0.3 * np.sin(2.5 * clock)
for time in times:
    recording[time - 20 : time + 21] += rng.uniform(0.8, 1.4) * waveforms[rng.integers(2)]

coder = ConvSparseCoder(random_state=0).fit([recording])
events = coder.find_events([recording])
n_found = np.sum(np.abs(events.position - times).min(axis=0) <= 3)
print(f"{len(events.atom)} events reported; {n_found} of the {len(times)} true ones are among them")

_, (left, right) = plt.subplots(1, 2, figsize=(12, 3.5), width_ratios=[1, 4], layout="constrained")
AtomsDisplay.from_estimator(coder, sampling_rate=1000, ax=left).ax_.set_title("Learned atoms")
EventsDisplay.from_estimator(coder, [recording[:1500]], sampling_rate=1000, ax=right)
right.set_title("Events")
plt.show()
