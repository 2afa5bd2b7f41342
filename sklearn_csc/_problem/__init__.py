"""The parts of an objective, and the solvers that take any combination of them."""
