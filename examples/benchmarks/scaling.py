"""Peak memory, growth of time with size, and start-up. Memory and start-up need Linux."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import run_parts, timed
from skimage import data as photos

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
    """Sample the anonymous memory of a new process, which leaves out a mapped file's pages."""
    imports = "import numpy as np, sklearn_csc as csc; from skimage import data; "
    process, peak = subprocess.Popen([sys.executable, "-c", imports + code], cwd=folder), 0
    while True:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
        try:
            if process.wait(0.002):
                raise RuntimeError(f"failed: {code}")
            return peak / 1024
        except subprocess.TimeoutExpired:
            continue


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


def growth(_):
    crop = photos.camera()[100:356, 150:406] + np.random.default_rng(0).normal(0, 10, (256, 256))
    crop = crop.astype(np.float32)
    inputs = [np.array([crop] * 2), np.array([crop] * 20), np.tile(crop, (5, 4))[None]]
    estimators = [
        csc.ConvSparseCoder(max_iter=5, sparse_output=True),
        csc.LayeredThresholdingTransformer((16, 64), link="pool"),
        csc.GradientFlowDenoiser(max_iter=200),
        csc.PatchDenoiser(stride=2),
    ]
    for model in estimators:
        for method in (model.fit, model.transform):
            model.set_params(random_state=0).fit(inputs[0])
            base, more, larger = (timed(partial(method, X), 2)[1] for X in inputs)
            print(
                f"{type(model).__name__}.{method.__name__}: {more / base:.1f}× for 10× the "
                f"samples, {larger / base:.1f}× for one sample 10× the size",
                flush=True,
            )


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
    run_parts(__doc__, memory, growth, start_up)
