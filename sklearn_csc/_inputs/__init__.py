"""Validation of data and parameters, for every public name."""
