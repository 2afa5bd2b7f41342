"""Accuracy of the layered estimators, beside random filters and aeon's fastest strong models.

Series run on one thread, and images on two.
"""

import tempfile

import numpy as np
from common import read_images, read_photo_set, read_series, read_ucr, run_parts, timed
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier, RidgeClassifierCV, RidgeCV
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from sklearn_csc import LayeredThresholdingClassifier, LayeredThresholdingTransformer

ALPHAS = np.logspace(0, 4.5, 10)


def random_filters(X, **options):
    """The default network for ``X``, with zero-mean random atoms on the same supports."""
    learned = LayeredThresholdingTransformer(max_iter=1, random_state=0, **options).fit(X)
    rng, dictionaries = np.random.default_rng(0), []
    for atoms in learned.components_:
        used = atoms.reshape(len(atoms), -1) != 0
        rows = rng.standard_normal(used.shape) * used
        rows -= used * rows.sum(axis=1, keepdims=True) / used.sum(axis=1, keepdims=True)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        dictionaries.append(rows.reshape(atoms.shape))
    front = LayeredThresholdingTransformer(
        dictionaries=dictionaries, link=learned.link_, features="rich", **options
    )
    if learned.n_spatial_axes_ == 1:  # as dilated atoms do, each gets a threshold of its own size
        dictionaries[0] *= learned.channel_scales_[:, None]
        spreads = np.hstack(list(front.fit(X).encode(X[:50])[0])).std(axis=1)
        dictionaries[0] /= np.maximum(spreads, 1e-3 * spreads.mean())[:, None, None]
    return clone(front)


def front_ends(X, **options):
    learned = LayeredThresholdingTransformer(random_state=0, **options)
    return {"learned": learned, "random filters": random_filters(X, **options)}


def pipeline(front, head=None):
    return make_pipeline(front, StandardScaler(copy=False), head or RidgeClassifierCV(ALPHAS))


def digits(_):
    X, y = load_digits(return_X_y=True)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    for name, front in front_ends(X, signal_shape=(8, 8)).items():
        print(f"{name}: {100 * cross_val_score(pipeline(front), X, y, cv=folds).mean():.2f}%")


def all_series(data):
    for name, X, y, X_test, y_test in read_ucr(data):
        yield name, X[:, None], y, X_test[:, None], y_test
    for name in ("PLAID", "JapaneseVowels", "RacketSports"):
        yield name, *read_series(data, name)


def padded(X, X_test):
    """The peers need one length."""
    length = max(x.shape[1] for x in (*X, *X_test))
    return [
        np.array([np.pad(x, [(0, 0), (0, length - x.shape[1])]) for x in part], float)
        for part in (X, X_test)
    ]


def predict_timed(model, X, y, X_test):
    """The predictions, and the time to fit and predict, after a warm-up on a few samples."""
    few = [np.argmax([x.shape[1] for x in X]), *np.unique(y, return_index=True)[1]]
    some = X[few] if isinstance(X, np.ndarray) else [X[row] for row in few]
    clone(model).fit(some, y[few]).predict(some)
    with threadpool_limits(1):
        return timed(lambda: model.fit(X, y).predict(X_test))


def series(data):
    from aeon.classification.convolution_based import (
        MiniRocketClassifier,
        MultiRocketHydraClassifier,
    )

    table = []
    for name, X, y, X_test, y_test in all_series(data):
        ours = {key: pipeline(front) for key, front in front_ends(X, channel_axis=0).items()}
        ours["joint"] = LayeredThresholdingClassifier(channel_axis=0, random_state=0)
        peers = {
            "MiniRocket": MiniRocketClassifier(random_state=0),
            "MultiRocket with Hydra": MultiRocketHydraClassifier(random_state=0),
        }
        full, full_test = padded(X, X_test)
        results = [predict_timed(model, X, y, X_test) for model in ours.values()]
        results += [predict_timed(model, full, y, full_test) for model in peers.values()]
        table.append([(np.mean(found == y_test), seconds) for found, seconds in results])
        print(f"{name:18}", *(f"{a:.3f} in {s:5.2f} s  " for a, s in table[-1]), flush=True)
    for name, column in zip(ours | peers, np.swapaxes(table, 0, 1), strict=True):
        print(f"{name}: mean {column[:, 0].mean():.4f}, {column[:, 1].sum():.1f} s in all")


def regression(data):
    from aeon.regression.convolution_based import MiniRocketRegressor

    X, y, X_test, y_test = read_series(data, "Tecator")
    X, X_test = padded(X, X_test)
    fronts = front_ends(X, channel_axis=0)
    models = {name: pipeline(front, RidgeCV(ALPHAS)) for name, front in fronts.items()}
    for name, model in (models | {"MiniRocket": MiniRocketRegressor(random_state=0)}).items():
        print(f"{name}: {root_mean_squared_error(y_test, model.fit(X, y).predict(X_test)):.3f}")


def report(name, model, X, y, X_test, y_test):
    accuracy, seconds = timed(lambda: model.fit(X, y).score(X_test, y_test))
    print(f"{name}: {100 * accuracy:.2f}% in {seconds:.0f} s", flush=True)


def compare(name, split, head=None, **options):
    for kind, front in front_ends(split[0], n_jobs=2, **options).items():
        report(f"{name}, {kind}", pipeline(front, head), *split)


def joint_model(**options):
    return LayeredThresholdingClassifier(n_jobs=2, random_state=0, **options)


def small_images(data):
    X, y, *test = read_images(data, "mnist")
    for name, split, options in (
        ("KTH-TIPS", read_photo_set(data, "kth_tips", 360), {}),
        ("CIFAR-10", read_photo_set(data, "cifar10", 4000), {"channel_axis": -1}),
        ("MNIST, 1,000", (X[:1000], y[:1000], *test), {}),
        ("MNIST, 7,000", (X[:7000], y[:7000], *test), {}),
    ):
        compare(name, split, **options)
        report(f"{name}, joint", joint_model(**options), *split)


def pipelines(data):
    for images, alpha in {"mnist": 1000, "fashion": 3000}.items():  # by leave-one-out, in training
        compare(images, read_images(data, images), RidgeClassifier(alpha, copy_X=False))


def joint(data):
    for images in ("mnist", "fashion"):
        report(images, joint_model(), *read_images(data, images))


def pursuits(data):
    """The plain layered model, with the same parameters under each pursuit."""
    for images in ("mnist", "fashion"):
        X, y, *test = read_images(data, images)
        for pursuit in ("thresholding", "ml_ista", "ml_fista"):
            model = joint_model(n_components=(16, 32), atom_size=(5, 3), stride=2, pursuit=pursuit)
            report(f"{images}, {pursuit}", model, X[:5000], y[:5000], *test)


def cached_search(data):
    X = read_images(data, "mnist")[0]

    def fit_all(betas):
        with tempfile.TemporaryDirectory() as cache:
            for beta in betas:
                LayeredThresholdingTransformer(beta=beta, memory=cache, random_state=0).fit(X)

    one, ten = (timed(lambda n=n: fit_all(np.linspace(0.05, 0.5, n)), 2)[1] for n in (1, 10))
    print(f"one value {one:.2f} s, ten values {ten:.2f} s, {ten / one:.2f}×")


if __name__ == "__main__":
    parts = series, regression, digits, small_images, pipelines, joint, pursuits
    run_parts(__doc__, *parts, cached_search)
