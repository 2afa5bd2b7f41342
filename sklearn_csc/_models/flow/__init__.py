"""The gradient flow: its weights, its guide, its steps, and running it on signals."""
