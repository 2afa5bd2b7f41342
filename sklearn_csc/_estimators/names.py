"""The names of the output's columns."""

from typing import Any, ClassVar

import numpy as np
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils import metadata_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

_MAX_NAMES = 1 << 20  # a notebook asks for them all, whenever it shows an estimator


class NumberedColumns:
    """For estimators whose output is codes or features."""

    def _count_columns(self) -> int:
        raise NotImplementedError

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The class's name in lower case, followed by each column's number."""
        check_is_fitted(self)
        if (count := self._count_columns()) > _MAX_NAMES:
            raise ValueError(f"The output's {count:,} columns are too many to name. Use pooling.")
        if hasattr(self, "n_features_in_"):  # for its checks against the names that fit saw
            OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        prefix = type(self).__name__.lower()
        return np.array([f"{prefix}{number}" for number in range(count)], object)


def _has_columns(estimator: Any) -> bool:
    return hasattr(estimator, "n_features_in_") or not hasattr(estimator, "n_channels_")


class SameColumns(OneToOneFeatureMixin):
    """For the denoisers. Stacks of images have no columns, and stay arrays under `set_output`."""

    __metadata_request__transform: ClassVar = {"out": metadata_routing.UNUSED}

    @available_if(_has_columns)
    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the input's columns."""
        return super().get_feature_names_out(input_features)
