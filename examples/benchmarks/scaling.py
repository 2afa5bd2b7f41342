"""Peak memory, growth with size and channels, Ctrl-C, and start-up. Memory needs Linux."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from common import run_parts, timed, watch_memory
from scipy import ndimage
from skimage import data as photos
from sklearn.base import clone

import sklearn_csc as csc

HUGE = "photo = np.tile(data.astronaut(), (6, 8, 1))[:3000, :4000].copy(); "
JOBS = {
    "denoise, 12 MP colour": HUGE + "csc.denoise(photo, channel_axis=-1, n_jobs=2)",
    "sparse codes, 12 MP grey": HUGE + "photo = photo[..., 1].copy(); "
    "csc.ConvSparseCoder(sparse_output=True, max_iter=10).fit_transform([photo])",
    "sparse codes, 12 MP colour": HUGE + "csc.ConvSparseCoder(sparse_output=True, max_iter=10, "
    "channel_axis=-1).fit_transform([photo])",
    "learning, 100 photos": "X = [np.roll(data.astronaut(), i, 0) for i in range(100)]; "
    "csc.ConvSparseCoder(channel_axis=-1, max_iter=10).fit(X)",
    "learning, 2 GB mapped recording": "csc.ConvSparseCoder().fit(np.load('long.npy', 'r'))",
}
FIRST_CALLS = {
    "ConvSparseCoder": "csc.ConvSparseCoder(max_iter=2).fit_transform(X)",
    "LayeredThresholdingTransformer": "csc.LayeredThresholdingTransformer().fit_transform(X)",
    "LayeredThresholdingClassifier": "csc.LayeredThresholdingClassifier(max_iter=1).fit(X, y)",
    "GradientFlowDenoiser": "csc.GradientFlowDenoiser(max_iter=2).fit_transform(X)",
    "PatchDenoiser": "csc.PatchDenoiser().fit_transform(X[:1])",
}


def peak_memory(code, folder):
    imports = "import numpy as np, sklearn_csc as csc; from skimage import data; "
    process = subprocess.Popen([sys.executable, "-c", imports + code], cwd=folder)
    with watch_memory(process.pid) as peak:
        if process.wait():
            raise RuntimeError(f"failed: {code}")
    return peak[0]


def memory(_):
    with tempfile.TemporaryDirectory() as folder:
        recording = np.lib.format.open_memmap(
            Path(folder, "long.npy"), "w+", np.float32, (1, 500_000_000)
        )
        recording.reshape(-1, 250_000)[:] = photos.camera().ravel()[:250_000]
        recording.flush()
        for name, code in JOBS.items():
            peak, seconds = timed(partial(peak_memory, code, folder))
            print(f"{name}: {peak:.0f} MiB, {seconds:.0f} s", flush=True)


def methods(X, axis=None):
    """Yield a name, a model that is fitted to X, and the name of one of its methods."""
    small = {"max_iter": 3, "channel_axis": axis, "random_state": 0}
    coder, layered = csc.ConvSparseCoder, csc.LayeredThresholdingTransformer
    greedy = {"algorithm": "omp", "max_stripe_nonzeros": 3}
    coding = "fit transform reconstruct score"
    for name, model, names in [
        ("coder", coder(8, 8, sparse_output=True, **small), f"{coding} encode find_events"),
        ("omp", coder(8, 8, sparse_output=True, **greedy, **small), coding),
        ("threshold", coder(8, 8, sparse_output=True, algorithm="threshold", **small), coding),
        ("layered", layered(**small), "fit transform reconstruct"),
        ("ml_ista", layered((8, 8), pursuit="ml_ista", **small), "transform"),
        ("classifier", csc.LayeredThresholdingClassifier(**small), "fit predict"),
        (
            "flow",
            csc.GradientFlowDenoiser(**small | {"max_iter": 50}),
            "fit transform score energy",
        ),
        ("patches", csc.PatchDenoiser(stride=3, **small), "fit transform"),
    ]:
        model.fit(X, np.arange(len(X)) % 2)
        yield from ((name, model, method) for method in names.split())


def call(model, method, X):
    if method == "fit":
        return clone(model).fit(X, np.arange(len(X)) % 2)
    return getattr(model, method)(X)


def growth(_):
    rng = np.random.default_rng(0)
    crop = photos.camera()[100:356, 150:406]
    inputs = [np.array([crop] * 2), np.array([crop] * 20), np.array([np.tile(crop, (5, 2))] * 2)]
    inputs = [(X + rng.normal(0, 10, X.shape)).astype(np.float32) for X in inputs]
    for name, model, method in methods(inputs[0]):
        base, more, larger = (timed(partial(call, model, method, X), 3)[1] for X in inputs)
        print(
            f"{name} {method}: {more / base:.1f}× for 10× the samples, {larger / base:.1f}× for "
            "samples of 10× the size",
            flush=True,
        )


def channels(_):
    rng, costs = np.random.default_rng(0), {}
    sources = ndimage.gaussian_filter1d(rng.standard_normal((8, 6, 2000)), 3)
    for n_channels in (30, 300):
        X = rng.standard_normal((n_channels, 6)) @ sources
        X = (X + rng.normal(0, 0.1, X.shape)).astype(np.float32)
        for name, model, method in methods(X, axis=0):
            seconds = timed(work := partial(call, model, method, X), 2)[1]
            tracemalloc.start()
            work()
            costs.setdefault((name, method), []).append(
                (seconds, tracemalloc.get_traced_memory()[1])
            )
            tracemalloc.stop()
    for (name, method), (few, many) in costs.items():
        longer, larger = np.divide(many, few)
        print(
            f"{name} {method}: {longer:.1f}× the time and {larger:.1f}× the memory of 30 channels"
        )


def interrupts(_):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    X = np.tile(photos.camera(), (4, 4, 4)) + np.random.default_rng(0).normal(
        0, 10, (4, 2048, 2048)
    )
    for name, model, method in methods(X[:, :99, :99]):
        model.set_params(n_jobs=2, **{"max_iter": 1000} if method == "fit" else {})
        (timer := threading.Timer(1.5, signal.raise_signal, [signal.SIGINT])).start()
        started = time.perf_counter()
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                call(model, method, X)
        timer.join()
        while True:  # until no thread works
            idle_at, used = time.perf_counter(), time.process_time()
            time.sleep(0.1)
            if time.process_time() - used < 0.01:
                break
        print(f"{name} {method}: all threads stop {idle_at - started - 1.5:.2f} s after Ctrl-C")


def refusals(_):
    """Under a cap of 4 GiB on the address space."""
    X, huge = (
        np.random.default_rng(0).random((4, 48, 48)),
        np.broadcast_to(np.uint8(1), (9, 10**5, 10**5)),
    )
    coder, layered = csc.ConvSparseCoder, csc.LayeredThresholdingTransformer
    flow, fixed = csc.GradientFlowDenoiser, coder(dictionary=X[:, :5, :5]).fit(X)
    requests = {
        "stride": partial(layered(4, stride=1000).fit, X),
        "dilation": partial(layered(4, dilations=[10**8]).fit, X[:, 0]),
        "filters": partial(flow(10**6).fit, X),
        "steps": partial(flow(n_steps=10**6).fit, X),
        "weights": partial(layered((16_000, 16_000), 9).fit, X),
        "tables of lags": partial(coder(16_000, 20).fit, X),
        "channels": partial(coder(channel_axis=0).fit, np.zeros((1, 20_000, 9))),
        "dense codes": partial(fixed.encode, huge),
        "reconstruction": partial(fixed.reconstruct, huge),
        "denoised stack": partial(flow(model="fast").fit(X).transform, huge),
        "enlargement": partial(csc.restore, X[0], upsample=10**4),
    }
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, before[1]))
    for name, request in requests.items():
        started = time.perf_counter()
        try:
            request()
            print(f"{name}: not refused")
        except ValueError as error:
            print(f"{name}: {time.perf_counter() - started:.3f} s: {error}")
    resource.setrlimit(resource.RLIMIT_AS, before)


def start_up(_):
    for name, call in FIRST_CALLS.items():
        code = (
            "import time, numba, numpy as np, sklearn.base; start = time.perf_counter(); "
            "import sklearn_csc as csc; X = np.random.default_rng(0).random((4, 24, 24), 'f'); "
            f"y = [0, 1, 0, 1]; {call}; print(time.perf_counter() - start)"
        )
        with tempfile.TemporaryDirectory() as cache:
            environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
            first, later = (
                float(subprocess.check_output([sys.executable, "-c", code], env=environment))
                for _ in range(2)
            )
        print(f"{name}: first process {first:.1f} s, a later one {later:.2f} s", flush=True)


if __name__ == "__main__":
    run_parts(__doc__, memory, growth, channels, interrupts, refusals, start_up)
