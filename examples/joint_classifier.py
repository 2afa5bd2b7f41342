"""
The joint classifier
====================

Train the dictionaries, the thresholds and a linear classifier together on the labels of digits.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.metrics import ConfusionMatrixDisplay
from sklearn.model_selection import train_test_split

from sklearn_csc import LayeredThresholdingClassifier
from sklearn_csc.plotting import AtomsDisplay, ObjectiveDisplay

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)

model = LayeredThresholdingClassifier(signal_shape=(8, 8), early_stopping=True, random_state=0)
model.fit(X_train, y_train)
print(f"Test accuracy after {model.n_iter_} epochs: {model.score(X_test, y_test):.3f}")

_, axes = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
ObjectiveDisplay.from_estimator(model, ax=axes[0]).ax_.set(xlabel="Epoch", ylabel="Cross-entropy")
AtomsDisplay.from_estimator(model, layer=-1, ax=axes[1]).ax_.set_title("Atoms of the last layer")
ConfusionMatrixDisplay.from_estimator(model, X_test, y_test, colorbar=False, ax=axes[2])
plt.show()
