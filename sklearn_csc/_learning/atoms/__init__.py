"""Learning one convolutional dictionary."""
