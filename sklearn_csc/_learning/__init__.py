"""Learning atoms, activations and classifiers."""
