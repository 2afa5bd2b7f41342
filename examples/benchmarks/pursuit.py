"""The time that OMP takes on a signal 10 times as long.

Prints the best of five runs, in processor time, so that other work on the machine counts less.
"""

import time

import numpy as np

from sklearn_csc import ConvSparseCoder, datasets

NOISE_STD = 0.02
LINE = {"n_components": 4, "atom_size": 64, "stripe_sparsity": 3, "max_coherence": 0.19}
IMAGE = {"n_components": 4, "atom_size": 8, "stripe_sparsity": 2, "max_coherence": 0.3}
SIZES = [(LINE, 10_000, 100_000), (LINE, 100_000, 1_000_000), (IMAGE, (160, 160), (400, 640))]


def measure(data, X, **limits):
    coder = ConvSparseCoder(
        dictionary=data.dictionary,
        algorithm="omp",
        boundary="circular",
        baseline=None,
        sparse_output=True,
        **limits,
    ).fit(X)
    times = []
    for _ in range(5):
        start = time.process_time()
        coder.transform(X)
        times.append(time.process_time() - start)
    return min(times)


def measure_stops(setting, shape):
    data = datasets.make_sparse_signals(1, shape, **setting, noise_std=NOISE_STD, random_state=0)
    sparsity = setting["stripe_sparsity"]
    return {
        "stripes, clean": measure(data, data.clean, max_stripe_nonzeros=sparsity),
        "stripes, noisy": measure(data, data.X, max_stripe_nonzeros=sparsity),
        "error, noisy": measure(data, data.X, max_error=np.linalg.norm(data.noise)),
    }


if __name__ == "__main__":
    print(f"{'shapes':26}{'stop':16}{'short, ms':>10}{'long, ms':>10}{'ratio':>7}")
    for setting, *shapes in SIZES:
        short, long = (measure_stops(setting, shape) for shape in shapes)
        for stop in short:
            print(
                f"{shapes!s:26}{stop:16}{1e3 * short[stop]:10.1f}{1e3 * long[stop]:10.1f}"
                f"{long[stop] / short[stop]:7.1f}"
            )
