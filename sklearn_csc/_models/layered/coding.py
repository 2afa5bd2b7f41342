"""What a fitted layered estimator does to one batch. Small enough to send to any worker."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._ops.arrays import as_floats
from ..._ops.baseline import baseline_reach, split_raw
from ..._ops.geometry import Shape
from ..._ops.pooling import Pooling
from ..._ops.threads import Runner
from ..report import Report, has_nonzero, make_report
from .features import pool_codes, pooled_forward
from .network import Network
from .pursuits import approximate_on_support, basis_pursuit, multi_layer_ista


class LayeredCoder(NamedTuple):
    """A fitted model's settings. Whatever codes a batch also gives a `Report`."""

    network: Network
    pooling: Pooling | None
    pursuit: str
    tol: float
    n_iterations: int
    steps: list[float]  # of ML-ISTA and ML-FISTA
    baseline: str | None
    baseline_size: Shape

    def detail(self, batch: np.ndarray) -> np.ndarray:
        return self._split(batch)[0]

    def encode(self, run: Runner, job: tuple[np.ndarray, ...]) -> Report:
        """Write the maps of ``job[0]`` into the other arrays of ``job``."""
        batch, *out = job
        return self._pursue(self.detail(batch).astype(out[0].dtype, copy=False), run, out)[1]

    def features(self, batch: np.ndarray, run: Runner) -> tuple[np.ndarray, Report]:
        if self.pooling is not None and self.pursuit == "thresholding":
            reach = baseline_reach(self.baseline_size)
            rows = pooled_forward(self.network, self.pooling, batch, self.detail, reach, run)
            return rows, make_report(batch, bool(rows.max() > 1e-6))
        codes, report = self._pursue(self.detail(batch), run)
        if self.pooling is None:
            return codes[-1].reshape(len(batch), -1), report
        return pool_codes(self.network, self.pooling, batch.shape[2:], codes), report

    def reconstruct(self, batch: np.ndarray, run: Runner) -> tuple[np.ndarray, Report]:
        detail, baseline = self._split(batch)
        if self.pursuit == "thresholding" or (self.steps and self.n_iterations == 1):
            approximation = approximate_on_support(self.network, detail)
            return approximation + baseline, make_report(batch, has_nonzero(approximation))
        codes, report = self._pursue(detail, run)
        return self.network.decode(codes[-1], batch.shape[2:]) + baseline, report

    def _split(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray | int]:
        boundary = self.network.layers[0].dictionary.boundary
        return split_raw(as_floats(batch), self.baseline_size, boundary, self.baseline)

    def _pursue(
        self, detail: np.ndarray, run: Runner, out: Sequence[np.ndarray] = ()
    ) -> tuple[list[np.ndarray], Report]:
        gap = 0.0
        if self.pursuit == "thresholding":
            codes, out = self.network.forward(detail, out, run), ()
        elif self.pursuit == "basis_pursuit":
            codes, gap = basis_pursuit(self.network, detail, self.tol, self.n_iterations, run)
        else:
            codes = multi_layer_ista(
                self.network, detail, self.steps, self.n_iterations, self.pursuit == "ml_fista"
            )
        for target, maps in zip(out, codes, strict=False):
            target[...] = maps
        return codes, make_report(detail, has_nonzero(codes[-1]), gap)
