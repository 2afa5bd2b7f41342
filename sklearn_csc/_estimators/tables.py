"""Lists of events and of artefacts, as users get them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.utils import Bunch

from .._ops.geometry import Shape


def join_rows(parts: Iterable[Any], batch_shapes: list[Shape]) -> Any:
    """One record of columns from each batch's, with ``sample`` counted over all batches."""
    firsts = np.cumsum([0, *(shape[0] for shape in batch_shapes)])
    moved = [
        part._replace(sample=part.sample + first)
        for part, first in zip(parts, firsts, strict=False)
    ]
    return moved[0]._make(map(np.concatenate, zip(*moved, strict=True)))


def as_table(rows: Any, as_frame: bool) -> Any:
    """A Bunch of the columns, or a DataFrame in which each spatial axis has its own."""
    if not as_frame:
        return Bunch(**rows._asdict())
    import pandas

    columns = {}
    for name, values in rows._asdict().items():
        if values.ndim == 1 or values.shape[1] == 1:
            columns[name] = values.ravel()
        else:
            columns |= {f"{name}_{axis}": column for axis, column in enumerate(values.T)}
    return pandas.DataFrame(columns)
