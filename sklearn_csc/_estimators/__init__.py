"""The scikit-learn interface: the only layer that warns and prints."""
