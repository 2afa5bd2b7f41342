"""Accuracy of the layered estimators, beside raw values and random filters. Uses two jobs."""

import tempfile

import numpy as np
from common import read_images, read_ucr, run_parts, timed
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier, RidgeClassifierCV
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from sklearn_csc import LayeredThresholdingClassifier, LayeredThresholdingTransformer


def random_filters(X, **options):
    """The default network for ``X``, with zero-mean random atoms on the same supports."""
    learned = LayeredThresholdingTransformer(max_iter=1, **options).fit(X)
    rng, dictionaries = np.random.default_rng(0), []
    for atoms in learned.components_:
        used = atoms.reshape(len(atoms), -1) != 0
        rows = rng.standard_normal(used.shape) * used
        rows -= used * rows.sum(axis=1, keepdims=True) / used.sum(axis=1, keepdims=True)
        dictionaries.append(
            (rows / np.linalg.norm(rows, axis=1, keepdims=True)).reshape(atoms.shape)
        )
    return LayeredThresholdingTransformer(dictionaries=dictionaries, link=learned.link_, **options)


def front_ends(X, **options):
    return {
        "learned": LayeredThresholdingTransformer(random_state=0, **options),
        "random filters": random_filters(X, **options),
        "raw values": FunctionTransformer(lambda X: X.reshape(len(X), -1).astype(np.float32)),
    }


def small_data_model(front):
    return make_pipeline(front, StandardScaler(), RidgeClassifierCV(np.logspace(-3, 3, 10)))


def digits(_):
    X, y = load_digits(return_X_y=True)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    for name, front in front_ends(X, signal_shape=(8, 8)).items():
        print(
            f"{name}: {100 * cross_val_score(small_data_model(front), X, y, cv=folds).mean():.2f}%"
        )


def ucr(data):
    table = []
    for name, X, y, X_test, y_test in read_ucr(data):
        fronts = front_ends(X)
        table.append([small_data_model(f).fit(X, y).score(X_test, y_test) for f in fronts.values()])
        print(f"{name:18}", np.round(table[-1], 3))
    print(f"mean of {list(fronts)}:", np.mean(table, axis=0).round(4))


def report(name, model, X, y, X_test, y_test):
    accuracy, seconds = timed(lambda: model.fit(X, y).score(X_test, y_test))
    print(f"{name}: {100 * accuracy:.2f}% in {seconds:.0f} s", flush=True)


def pipelines(data):
    for images, alpha in {"mnist": 300, "fashion": 1000}.items():  # from held-out training data
        split = read_images(data, images)
        for name, front in front_ends(split[0], n_jobs=2).items():
            ridge = RidgeClassifier(alpha=alpha, copy_X=False)
            report(
                f"{images}, {name}", make_pipeline(front, StandardScaler(copy=False), ridge), *split
            )


def joint(data):
    for images in ("mnist", "fashion"):
        model = LayeredThresholdingClassifier(n_jobs=2, random_state=0)
        report(images, model, *read_images(data, images))


def cached_search(data):
    X = read_images(data, "mnist")[0]

    def fit_all(betas):
        with tempfile.TemporaryDirectory() as cache:
            for beta in betas:
                LayeredThresholdingTransformer(beta=beta, memory=cache, random_state=0).fit(X)

    one, ten = (timed(lambda n=n: fit_all(np.linspace(0.05, 0.5, n)), 2)[1] for n in (1, 10))
    print(f"one value {one:.2f} s, ten values {ten:.2f} s, {ten / one:.2f}×")


if __name__ == "__main__":
    run_parts(__doc__, digits, ucr, pipelines, joint, cached_search)
