"""The scikit-learn interface: the only layer that validates, warns and prints."""
