"""Convolutional sparse coding on the CPU, as scikit-learn estimators."""
