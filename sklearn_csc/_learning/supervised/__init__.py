"""Training a network and its classifier on labels."""
