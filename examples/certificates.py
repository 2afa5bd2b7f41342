"""
Observed recovery against the certified region
==============================================

Codes of growing stripe sparsity are planted under one dictionary, with growing noise. The colour
is the share of signals whose exact support is found; the outline encloses the settings where the
theory guarantees that for every one of them. The conditions are sufficient and not necessary, so
recovery is perfect inside the outline, and goes on well beyond it.
"""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np

from sklearn_csc import LayeredThresholdingTransformer, datasets, theory

SPARSITIES = [1, 2, 3, 4, 6, 8, 10, 12, 16, 24, 32, 48]
NOISE_STDS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2]
STRIDE = 4
METHODS = {
    "Hard thresholding": (
        partial(theory.certify_thresholding, threshold="hard"),
        {"threshold": "hard"},
    ),
    "Basis pursuit": (theory.certify_basis_pursuit, {"pursuit": "basis_pursuit", "tol": 1e-6}),
}


def plant(sparsity):
    # One seed gives one dictionary, whatever the sparsity.
    return datasets.make_sparse_signals(
        20,
        512,
        n_components=5,
        atom_size=128,
        stride=STRIDE,
        stripe_sparsity=sparsity,
        max_coherence=0.045,
        noise_std=1.0,
        random_state=0,
    )


def attempt(data, noise_std, certify, options):
    """The share of exact supports, and whether all of them were guaranteed."""
    noise = noise_std * data.noise
    certificate = certify(data.dictionary, data.codes, noise, stride=STRIDE)
    is_certified = certificate[0].exact_support
    # Without a guarantee: half the smallest amplitude, or for the lasso just above the noise.
    fallback = 0.5 if "threshold" in options else max(0.1, 4 * noise_std)
    model = LayeredThresholdingTransformer(
        dictionaries=[data.dictionary],
        stride=STRIDE,
        beta=certificate.beta if is_certified else fallback,
        beta_scale="absolute",
        boundary="circular",
        baseline=None,
        **options,
    )
    (codes,) = model.fit(data.clean).encode(data.clean + noise)
    return np.mean(((codes != 0) == (data.codes != 0)).all(axis=(1, 2))), is_certified


planted = [plant(sparsity) for sparsity in SPARSITIES]
figure, axes = plt.subplots(1, 2, figsize=(10, 4.2), sharey=True, layout="constrained")
for ax, (title, method) in zip(axes, METHODS.items(), strict=True):
    results = [[attempt(data, std, *method) for data in planted] for std in NOISE_STDS]
    recovered, certified = np.moveaxis(results, -1, 0)
    image = ax.imshow(recovered, origin="lower", aspect="auto", cmap="Blues", vmin=0, vmax=1)
    edges, heights = np.arange(len(SPARSITIES) + 1) - 0.5, certified.sum(axis=0) - 0.5
    ax.stairs(heights, edges, baseline=-0.5, ec="orange", lw=2.5, hatch="/", label="certified")
    ax.set_xticks(range(len(SPARSITIES)), SPARSITIES)
    ax.set_yticks(range(len(NOISE_STDS)), NOISE_STDS)
    ax.set(title=title, xlabel="Stripe sparsity")
    print(
        f"{title}: {certified.sum():.0f} settings certified, "
        f"with recovery of {recovered[certified > 0].min():.0%} at worst"
    )
axes[0].set_ylabel("Standard deviation of the noise")
axes[0].legend(loc="upper right")
figure.colorbar(image, ax=axes, label="Share of exact supports")
coherence = theory.mutual_coherence(planted[0].dictionary, stride=STRIDE)
figure.suptitle(f"Amplitudes from 1 to 1.5, coherence {coherence:.3f}")
plt.show()
