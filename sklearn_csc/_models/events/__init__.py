"""Events: what stands out of a background, and recurs."""
