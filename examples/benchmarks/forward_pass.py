"""The layered pass beside the same ReLU network in PyTorch, with equal threads. Needs Linux.

Unset OPENBLAS_CORETYPE, if it is set: the matrix product must run at the machine's true peak.
"""

import ctypes
from functools import partial

import numpy as np
import torch
from common import run_parts, timed
from threadpoolctl import threadpool_limits

from sklearn_csc import LayeredThresholdingTransformer

NETWORKS = {
    "16 of 5×5, 64 of 3×3": [(16, 1, 5, 5), (64, 16, 3, 3)],
    "32 of 5×5, 32 of 5×5": [(32, 1, 5, 5), (32, 32, 5, 5)],
}
INPUTS = {"2,000 images of 28²": (2000, 28, 28), "one image of 1024²": (1, 1024, 1024)}


def timed_cold(function):
    """Give freed memory back between runs, so that both sides pay for the pages of their maps."""
    times = []
    for _ in range(4):
        result = None
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        result, seconds = timed(function)
        times.append(seconds)
    return result, min(times)


def network(batches, filters, biases):
    """Every layer's maps for each batch, as `encode` returns them."""
    results = []
    for batch in batches:
        results.append(maps := [batch])
        for w, b in zip(filters, biases, strict=True):
            maps.append(torch.relu_(torch.conv2d(maps[-1], w, b, padding=w.shape[-1] // 2)))
    return results


def time_torch(X, weights):
    """The best of two memory layouts and three batch sizes."""
    times = []
    for layout in (torch.contiguous_format, torch.channels_last):
        filters = [torch.from_numpy(w).to(memory_format=layout) for w in weights]
        biases = [torch.full((len(w),), -0.1) for w in weights]
        inputs = torch.from_numpy(X[:, None]).to(memory_format=layout)
        for size in {min(len(X), n) for n in (32, 256, 2000)}:
            with torch.inference_mode():
                maps, seconds = timed_cold(partial(network, inputs.split(size), filters, biases))
            times.append(seconds)
    return torch.cat([layers[-1] for layers in maps]).numpy(), min(times)


def networks(_):
    rng = np.random.default_rng(0)
    square = rng.standard_normal((2000, 2000), np.float32)
    for n_threads in (1, 2):
        torch.set_num_threads(n_threads)
        with threadpool_limits(n_threads):
            rate = 2 * 2000**3 / timed(lambda: square @ square, 3)[1]
        for net, shapes in NETWORKS.items():
            weights = [
                rng.standard_normal(s, np.float32) / np.prod(s[1:]).item() ** 0.5 for s in shapes
            ]
            for name, shape in INPUTS.items():
                X = rng.standard_normal(shape, np.float32)
                model = LayeredThresholdingTransformer(
                    dictionaries=[weights[0][:, 0], weights[1]], beta=0.1, beta_scale="absolute",
                    threshold="nonnegative", baseline=None, n_jobs=n_threads,
                ).fit(X)  # fmt: skip
                codes, ours = timed_cold(partial(model.encode, X))
                expected, peer = time_torch(X, weights)
                np.testing.assert_allclose(codes[-1][:50, :4], expected[:50, :4], atol=1e-4)
                share = 2 * X.size * sum(w.size for w in weights) / ours / rate
                print(
                    f"{n_threads} thread(s), {net}, {name}: ours {ours:.3f} s, "
                    f"PyTorch {peer:.3f} s, {peer / ours:.2f}×, {share:.0%} of the BLAS rate",
                    flush=True,
                )


if __name__ == "__main__":
    run_parts(__doc__, networks)
