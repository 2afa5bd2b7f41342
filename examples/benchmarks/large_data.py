"""Thin shapes, stores of 4 GB, and a Dask cluster. It needs Linux, and 9 GB of disk."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import dask
import h5py
import joblib
import numpy as np
import zarr
from common import read_ecg, run_parts, timed, watch_memory
from distributed import Client, LocalCluster
from scipy import ndimage, sparse
from skimage import data as photos
from threadpoolctl import threadpool_limits

import sklearn_csc as csc

MIB = 2**20
TRIM_THRESHOLD = "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_"


def alone(function, *arguments):
    """In a new process, whose memory holds nothing else."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def scene(shape):
    """Smooth blobs with edges, which repeat every 256 positions at most."""
    rng, period = np.random.default_rng(0), np.minimum(shape, 256)
    smooth = ndimage.gaussian_filter(rng.standard_normal(period, np.float32), 3, mode="wrap")
    return np.tile(np.tanh(2 * smooth / smooth.std()), np.ceil(shape / period).astype(int))[
        *map(slice, shape)
    ]


def noisy(clean, seed=0):
    values = np.random.default_rng(seed).standard_normal(clean.shape, np.float32)
    values *= 0.2
    values += clean
    return values


def rms(values):
    return np.sqrt(np.mean(np.square(values), dtype=float))


def run_thin(model, shape, path, is_turned):
    X = noisy(scene(shape))
    X = (np.ascontiguousarray(X.T) if is_turned else X)[None]
    with watch_memory() as peak:
        if is_turned:
            model = turned(joblib.load(path))
        else:
            joblib.dump(model.fit(X), path)
        result, seconds = timed(lambda: model.transform(X))
    is_codes = sparse.issparse(result)
    held = X.nbytes + (result.data.nbytes + result.indices.nbytes if is_codes else result.nbytes)
    if is_codes:
        result = model.inverse_transform(result, X.shape[1:])
    if result.shape == X.shape:
        result = result[0].T if is_turned else result[0]
    np.save(f"{path}{is_turned}.npy", result)
    return peak[0] - held / MIB, seconds


def turned(model):
    """The same model for samples whose axes are in reverse order."""

    def turn(atoms):
        axes = list(range(-model.n_spatial_axes_, 0))
        return np.ascontiguousarray(np.moveaxis(atoms, axes, axes[::-1]))

    is_layered = isinstance(model.components_, list)
    model.components_ = (
        list(map(turn, model.components_)) if is_layered else turn(model.components_)
    )
    for scale in getattr(model, "coarse_scales_", []):
        scale["filters"] = turn(scale["filters"])
    return model


def thin(_):
    volume = (20, 2048, 2048)
    for name, model, shape in [
        ("features", csc.LayeredThresholdingTransformer(pooling=1, features="plain"), volume),
        ("denoising", csc.GradientFlowDenoiser(max_iter=300), volume),
        ("sparse codes", csc.ConvSparseCoder(beta=0.3, max_iter=5, sparse_output=True), volume),
        ("denoising", csc.GradientFlowDenoiser(max_iter=300), (4, 3_000_000)),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            model, path = model.set_params(random_state=0), Path(folder, "model")
            costs = [alone(run_thin, model, shape, path, turn) for turn in (False, True)]
            one, other = (np.load(f"{path}{turn}.npy") for turn in (False, True))
        print(
            f"{name} of {shape}: {costs[0][0]:.0f} MiB beyond its data, {costs[0][1]:.0f} s; "
            f"transposed {costs[1][0]:.0f} MiB, {costs[1][1]:.0f} s, and "
            f"{rms(one - other) / rms(one):.2%} apart",
            flush=True,
        )


def denoise_store(folder):
    source, target = (zarr.open_array(folder / name) for name in ("noisy", "denoised"))
    with watch_memory() as peak:
        model, fitting = timed(lambda: csc.GradientFlowDenoiser(random_state=0).fit([source]))
        seconds = timed(lambda: model.transform([source], out=[target]))[1]
    error = rms(target[256:512, :256, :256] - scene((256, 256, 256)))
    print(f"{peak[0]:.0f} MiB; fit {fitting:.0f} s, transform {seconds:.0f} s; error {error:.3f}")


def volume_store(_):
    layout = {"shape": (512, 1024, 1024), "chunks": (64, 64, 64), "dtype": np.float64}
    with tempfile.TemporaryDirectory() as folder:
        source, _ = (zarr.create_array(Path(folder, n), **layout) for n in ("noisy", "denoised"))
        block = scene((256, 256, 256))
        for seed, index in enumerate(np.ndindex(2, 4, 4)):
            source[*(slice(256 * i, 256 * i + 256) for i in index)] = noisy(block, seed)
        alone(denoise_store, Path(folder))


def search_store(path, n_beats):
    with h5py.File(path) as file, watch_memory() as peak:
        coder, fitting = timed(lambda: csc.ConvSparseCoder(random_state=0).fit([file["ecg"]]))
        events, seconds = timed(lambda: coder.find_events([file["ecg"]]))
    print(
        f"{peak[0]:.0f} MiB; fit {fitting:.0f} s, search {seconds:.0f} s; "
        f"{len(events.position):,} events for {n_beats:,} beats"
    )


def recording_store(data):
    record, rng = read_ecg(data, "mitbih"), np.random.default_rng(0)
    lead = record["signal"][0].astype(float)
    n_copies = -(-(4 * 10**9) // lead.nbytes)
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := Path(folder, "long.h5"), "w") as file:
            stored = file.create_dataset("ecg", (n_copies * len(lead),), float)
            for first in range(0, len(stored), len(lead)):
                stored[first : first + len(lead)] = lead + rng.normal(0, lead.std() / 20, len(lead))
        alone(search_store, path, n_copies * len(record["beats"]))


def cluster_jobs(folder):
    """Each takes over 30 s on one thread."""
    photo = noisy(np.tile(photos.camera() / np.float32(64), (13, 13)))
    stored = zarr.create_array(Path(folder, "photo"), data=photo, chunks=(512, 512))
    denoiser = csc.GradientFlowDenoiser(model="natural").fit([stored])
    coder = csc.ConvSparseCoder(beta=0.03, max_iter=3, sparse_output=True, random_state=0)
    coder.fit([stored])
    learner = csc.ConvSparseCoder(64, 12, max_positions=2**22, max_iter=16, random_state=0)
    return {
        "denoising one sample": lambda: denoiser.transform([stored])[0],
        "coding one sample": lambda: coder.transform([stored]).sum(axis=1).A,
        "learning": lambda: learner.fit([stored]).objective_history_[-1:],
    }


def start_cluster(trims):
    """By default Dask's workers give back all freed memory, so each array is paged in anew."""
    with dask.config.set({} if trims else {TRIM_THRESHOLD: None}):
        options = {"threads_per_worker": 1, "dashboard_address": None, "memory_limit": 0}
        return LocalCluster(n_workers=2, **options)


def load_kernels():
    small = noisy(scene((2, 300, 300)))
    csc.denoise(small[0])
    csc.ConvSparseCoder(max_iter=2).fit(small).score(small)


def cluster(_):
    load_kernels()
    with tempfile.TemporaryDirectory() as folder:
        jobs = cluster_jobs(folder)
        serial = {name: timed(job) for name, job in jobs.items()}
        for trims in (False, True):
            with start_cluster(trims) as workers, Client(workers) as client:
                client.run(load_kernels)
                for name, job in jobs.items():
                    with joblib.parallel_config("dask"):
                        (result, two), (expected, one) = timed(job), serial[name]
                    print(
                        f"{name}, {'with' if trims else 'no'} trimming: one thread {one:.0f} s, "
                        f"two workers {two:.0f} s, {one / two:.2f}×; "
                        f"{rms(result - expected) / rms(expected):.0e} apart",
                        flush=True,
                    )


if __name__ == "__main__":
    with threadpool_limits(1):
        run_parts(__doc__, thin, volume_store, recording_store, cluster)
