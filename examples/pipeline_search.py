"""
A Pipeline with a search over β
===============================

Layered thresholding makes features for a linear classifier, and cross-validation chooses the
threshold. With ``memory``, dictionaries are learned once per fold, however many values are tried.
"""

from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_csc import LayeredThresholdingTransformer
from sklearn_csc.plotting import AtomsDisplay

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)
betas = [0.03, 0.1, 0.3, 1.0, 2.0]

with TemporaryDirectory() as cache:
    features = LayeredThresholdingTransformer(signal_shape=(8, 8), memory=cache, random_state=0)
    model = make_pipeline(features, StandardScaler(), RidgeClassifier(alpha=100))
    search = GridSearchCV(model, {"layeredthresholdingtransformer__beta": betas}, cv=3)
    search.fit(X_train, y_train)
print(f"{search.best_params_} has a test accuracy of {search.score(X_test, y_test):.3f}")

_, axes = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
scores = search.cv_results_
axes[0].errorbar(betas, scores["mean_test_score"], scores["std_test_score"], marker="o")
axes[0].set(xscale="log", xlabel="β", ylabel="Cross-validated accuracy")
for layer, ax in enumerate(axes[1:]):
    AtomsDisplay.from_estimator(search.best_estimator_[0], layer=layer, ax=ax)
    ax.set_title(f"Layer {layer + 1}")
plt.show()
