"""What the benchmarks share: their options, the public data sets, and timing."""

import argparse
import contextlib
import gzip
import threading
import time
from pathlib import Path

import numpy as np
from skimage.io import imread
from sklearn.model_selection import train_test_split

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def run_parts(description, *parts):
    """Run the functions named on the command line, or all, on the data folder."""
    names = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(names)}")
    parser.add_argument("--data", type=Path, help="laid out as the benchmarks page describes")
    args = parser.parse_args()
    for name in args.parts or names:
        print(f"== {name}", flush=True)
        names[name](args.data)


def timed(function, repeats=1):
    """The result, and the least time in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return result, min(times)


@contextlib.contextmanager
def watch_memory(process="self"):
    """A list of the peak anonymous memory in MiB, which leaves out a mapped file's pages."""
    peak, done = [0.0], threading.Event()

    def watch():
        with contextlib.suppress(OSError):  # the process has ended
            while not done.wait(0.002):
                lines = Path(f"/proc/{process}/status").read_text().splitlines()
                sizes = (int(line.split()[1]) for line in lines if line.startswith("RssAnon"))
                peak[0] = max(peak[0], sum(sizes) / 1024)

    threading.Thread(target=watch).start()
    try:
        yield peak
    finally:
        done.set()


def speed_up(peer, ours):
    """Either time is infinite if that side never reached the target."""
    if np.isinf([peer, ours]).any():
        return f"missed by {'us' if np.isinf(ours) else 'the peer'}"
    return f"{peer / ours:.1f}×"


def read_photos(folder):
    return [imread(path) for path in sorted(folder.iterdir())]


def read_ecg(data, name):
    """A record with its signal as (leads, time)."""
    return dict(np.load(next((data / "ecg").glob(f"{name}*.npz"))))


def read_images(data, name):
    """X_train, y_train, X_test, y_test of "mnist" or "fashion"."""
    if name == "mnist":
        stored = np.load(data / "mnist.npz")
        arrays = [stored[key] for key in ("X_train", "y_train", "X_test", "y_test")]
    else:
        arrays = [
            np.frombuffer(gzip.decompress((FASHION / file).read_bytes()), np.uint8, offset=skip)
            for split in ("train", "t10k")
            for file, skip in (
                (f"{split}-images-idx3-ubyte.gz", 16),
                (f"{split}-labels-idx1-ubyte.gz", 8),
            )
        ]
    return [array if i % 2 else array.reshape(-1, 28, 28) for i, array in enumerate(arrays)]


def read_photo_set(data, name, n_train):
    """X_train, y_train, X_test, y_test of "kth_tips" or "cifar10", with the classes in balance."""
    stored = np.load(data / "images" / f"{name}.npz")
    X, X_test, y, y_test = train_test_split(
        stored["X"], stored["y"], train_size=n_train, stratify=stored["y"], random_state=0
    )
    return X, y, X_test, y_test


def read_series(data, name):
    """X_train, y_train, X_test, y_test; each series is (channels, time)."""
    stored = np.load(data / "series" / f"{name}.npz")
    X, y, n = (
        np.split(stored["X"], np.cumsum(stored["lengths"])[:-1], 1),
        stored["y"],
        stored["n_train"],
    )
    return X[:n], y[:n], X[n:], y[n:]


def read_ucr(data):
    """Yield each set's name, X_train, y_train, X_test and y_test."""
    for path in sorted((data / "ucr").glob("*_TRAIN.tsv")):
        train, test = np.loadtxt(path), np.loadtxt(str(path).replace("_TRAIN", "_TEST"))
        yield path.stem.split("_")[0], train[:, 1:], train[:, 0], test[:, 1:], test[:, 0]
