"""Stored models: the container, each estimator's named state, and migrations."""
