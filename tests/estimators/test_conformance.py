import pytest
from sklearn.base import clone, is_classifier
from sklearn.utils import estimator_checks as checks

import sklearn_csc as csc

ESTIMATORS = [
    csc.ConvSparseCoder(),
    csc.GradientFlowDenoiser(),
    csc.LayeredThresholdingTransformer(),
    csc.LayeredThresholdingClassifier(),
]

# scikit-learn's checks code noise of two or three values, which can leave every code zero.
pytestmark = pytest.mark.filterwarnings("ignore:beta=.*every code zero")


def brief(estimator):
    """On tiny data the classifier takes hundreds of epochs, which few checks depend on."""
    return clone(estimator).set_params(max_iter=3) if is_classifier(estimator) else estimator


@checks.parametrize_with_checks(ESTIMATORS)
def test_common_checks(estimator, check):
    judges_predictions = "classifiers" in check.func.__name__
    check(estimator if judges_predictions else brief(estimator))


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
@pytest.mark.parametrize(
    "check",
    [
        checks.check_set_output_transform,
        checks.check_set_output_transform_pandas,
        checks.check_set_output_transform_polars,
        checks.check_global_output_transform_pandas,
        checks.check_get_feature_names_out_error,
        checks.check_transformer_get_feature_names_out,
        checks.check_transformer_get_feature_names_out_pandas,
        checks.check_dataframe_column_names_consistency,
    ],
)
def test_output_and_feature_name_checks(estimator, check):
    check(type(estimator).__name__, brief(estimator))
