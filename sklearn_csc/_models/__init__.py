"""The models and their solvers, for given atoms."""
