"""Training a gradient flow: its pairs of crops, its free weights and its gradients."""
