import multiprocessing
import os
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from reference import random_atoms, smooth_images
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import sklearn_csc as csc
from sklearn_csc._estimators.jobs import map_batches

RNG = np.random.default_rng(0)
X = (smooth_images(RNG, 40, 84, 84) + RNG.normal(0, 10, (40, 84, 84))).astype(np.float32)
Y = np.arange(40) % 2
ESTIMATORS = [
    csc.ConvSparseCoder(6, max_iter=3, pooling="mean", random_state=0),
    csc.LayeredThresholdingTransformer((4, 8), random_state=0),
    csc.LayeredThresholdingClassifier((4, 8), max_iter=1, random_state=0),
    csc.GradientFlowDenoiser(8, max_iter=4, random_state=0),
]


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def serial():
    return [clone(model).fit_transform(X, Y) for model in ESTIMATORS]


@pytest.mark.parametrize("backend", ["threading", "loky", "dask"])
def test_every_backend_gives_the_serial_result(backend, serial, request):
    if backend == "dask":
        request.getfixturevalue("client")
    search = GridSearchCV(
        csc.ConvSparseCoder(dictionary=random_atoms(RNG, 4, 5, 5)), {"beta": [0.1, 0.3]}, cv=2
    )
    scores = search.fit(X).cv_results_["mean_test_score"]
    with joblib.parallel_config(backend, n_jobs=2):
        for model, expected in zip(ESTIMATORS, serial, strict=True):
            assert_array_equal(clone(model).fit_transform(X, Y), expected)
        assert_allclose(search.fit(X).cv_results_["mean_test_score"], scores)


def test_batches_run_on_the_cluster(client):
    with joblib.parallel_config("dask"):
        processes = set(map_batches(lambda batch, run: os.getpid(), range(8), None))
    assert processes <= set(client.run(os.getpid).values())


def test_killing_a_worker_loses_nothing(client):
    model = clone(ESTIMATORS[0]).set_params(max_iter=12)
    expected = clone(model).fit_transform(X)
    n_tasks = len(client.get_task_stream())
    victim = next(iter(client.run(os.getpid).values()))

    def kill_once_busy():
        while len(client.get_task_stream()) < n_tasks + 6:
            threading.Event().wait(0.01)
        os.kill(victim, 9)

    threading.Thread(target=kill_once_busy, daemon=True).start()
    with joblib.parallel_config("dask"):
        assert_array_equal(model.fit_transform(X), expected)
    assert victim not in client.run(os.getpid).values()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("model", ESTIMATORS, ids=lambda model: type(model).__name__)
def test_threads_and_forks_share_a_fitted_model(model):
    model = clone(model).set_params(n_jobs=2).fit(X[:8], Y[:8])
    expected = model.transform(X)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(model.transform, [X] * 3))
    if sys.platform == "linux":
        with multiprocessing.get_context("fork").Pool(1) as pool:
            results.append(pool.apply_async(model.transform, [X]).get(timeout=120))
    for result in results:
        assert_array_equal(result, expected)


def test_works_where_no_directory_is_writable():
    code = """
import tempfile
import numpy as np

def refuse(*args, **kwargs):
    raise PermissionError

tempfile.TemporaryFile = refuse  # numba's test of each cache directory
from sklearn_csc._kernels import convolution
from sklearn_csc._ops.convolution import analyse
print(analyse(np.ones((1, 1, 5)), np.ones((1, 1, 3))).sum(), convolution.analyse.stats.cache_path)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "13.0",
        "None",
    ]


def test_learning_sends_each_batch_once(client, monkeypatch):
    sent, submit = [], client.submit

    def watched(function, *arguments, **options):
        sent.extend(x for x in arguments if isinstance(x, np.ndarray))
        for _, (_, job, *_), _ in options.get("tasks", []):
            assert not any(isinstance(batch, np.ndarray) for batch, _ in job)
        return submit(function, *arguments, **options)

    monkeypatch.setattr(client, "submit", watched)
    with joblib.parallel_config("dask"):
        clone(ESTIMATORS[0]).fit(X)
    assert sum(batch.size for batch in sent) == X.size


def test_workers_of_both_vector_widths_give_the_serial_result(client, tmp_path, monkeypatch):
    if platform.machine() != "x86_64":
        pytest.skip("the narrow width is that of AVX2")
    monkeypatch.setattr("sklearn_csc._ops.pieces.PIECE_VALUES", 30_000)
    photo = [zarr.create_array(tmp_path / "photo", data=np.block([[*X[:5]]] * 5))]
    coder = clone(ESTIMATORS[0]).set_params(tol=1e-3)
    model = coder.fit(X).decode(coder.encode(photo))
    narrow = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    cluster = client.cluster
    spec = cluster.new_spec | {"options": cluster.new_spec["options"] | {"env": narrow}}
    cluster.worker_spec["narrow"] = spec
    cluster.scale(3)
    client.wait_for_workers(3)
    with joblib.parallel_config("dask"):
        mixed = coder.fit(X).decode(coder.encode(photo))
    assert client.run(lambda dask_worker: dask_worker.state.executed_count)[
        cluster.workers["narrow"].worker_address
    ]
    assert np.linalg.norm(mixed - model) < 0.02 * np.linalg.norm(model)
