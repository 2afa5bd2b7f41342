"""Lists of events and of artefacts, as users get them."""

from typing import Any

from sklearn.utils import Bunch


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
