"""Learning a network without labels."""
