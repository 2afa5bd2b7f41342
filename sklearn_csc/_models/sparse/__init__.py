"""One layer of sparse codes: the lasso, the greedy pursuit, and events."""
