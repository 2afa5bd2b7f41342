"""Small models whose options, between them, set every attribute that can be stored."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import clone
from sklearn.decomposition import DictionaryLearning, MiniBatchDictionaryLearning, SparseCoder

import sklearn_csc as csc

LABELS = np.array(["a", "b"] * 3, dtype=object)
ATOMS = np.cos(np.arange(18.0) ** 2).reshape(2, 3, 3)
IMAGES = {"signal_shape": (9, 10), "random_state": 0}


def coder(**options):
    return csc.ConvSparseCoder(2, 3, **{**IMAGES, "max_iter": 3, **options})


def layered(n_components=(2, 3), **options):
    return csc.LayeredThresholdingTransformer(
        n_components, 3, **{**IMAGES, "max_iter": 3, **options}
    )


def classifier(**options):
    return csc.LayeredThresholdingClassifier(3, max_iter=2, **{**IMAGES, **options})


def denoiser(**options):
    return csc.GradientFlowDenoiser(4, 3, n_steps=2, max_iter=2, **{**IMAGES, **options})


def patches(estimator=None):
    return csc.PatchDenoiser(estimator, patch_size=3, noise_std=0.3, **IMAGES)


CASES = {
    "coder": coder(tol=1e-9, random_state=np.random.RandomState(0)),
    "coder_omp": coder(algorithm="omp", max_stripe_nonzeros=2, sparse_output=True),
    "coder_threshold": coder(algorithm="threshold", positive=True, pooling="max"),
    "coder_fixed": coder(dictionary=ATOMS, tol=1e-9, max_iter="auto", nan_policy="omit"),
    "coder_rank1": coder(rank1=True, tol=1e-9, channel_axis=0, signal_shape=(2, 45)),
    "layered": layered(beta=(0.1, 0.2), link="pool"),
    "layered_dilated": layered(2, dilations=(1, 2), signal_shape=None),
    "layered_basis_pursuit": layered(pursuit="basis_pursuit", tol=1e-9, pooling=None),
    "layered_ml_ista": layered(pursuit="ml_ista", threshold="nonnegative", whiten=False),
    "layered_fixed": layered(2, dictionaries=[ATOMS], pursuit="ml_fista", baseline=None),
    "layered_series": layered("auto", channel_axis=0, signal_shape=(9, 10), invariance="mirror"),
    "classifier": classifier(class_weight={"a": 2}),
    "classifier_stopped": classifier(early_stopping=True, pooling=None, whiten=False),
    "denoiser": denoiser(noise_std=0.3, random_state=np.random.default_rng(0)),
    "denoiser_tied": denoiser(tied=True, activation="huber", train_noise=(0.1, 0.5)),
    "denoiser_autoencoder": denoiser(flow="autoencoder", noise_std=0.3, warm_start=True),
    "denoiser_guided": denoiser(n_scales=2, guide_width=3, noise_std=np.linspace(0.2, 0.4, 90)),
    "denoiser_natural": csc.GradientFlowDenoiser(model="natural", noise_std=0.3, **IMAGES),
    "patches": patches(),
    "patches_coder": patches(coder(signal_shape=None, tol=1e-9)),
    "patches_layered": patches(layered(2, signal_shape=None)),
    "patches_denoiser": patches(denoiser(signal_shape=None)),
    "patches_sklearn": patches(MiniBatchDictionaryLearning(4, max_iter=2)),
    "patches_dictionary": patches(DictionaryLearning(4, max_iter=2)),
    "patches_sparse_coder": patches(SparseCoder(ATOMS.reshape(2, 9))),
    "sklearn_online": MiniBatchDictionaryLearning(2, max_iter=2, random_state=0),
}


def table():
    values = np.sin(np.arange(6 * 90).reshape(6, 90) ** 1.5)
    return pd.DataFrame(values, columns=[f"pixel{i}" for i in range(90)])


def fitted(name):
    return clone(CASES[name]).fit(table(), LABELS)


def result(model):
    rows = model.transform(table())
    return rows.toarray() if sparse.issparse(rows) else np.asarray(rows)
