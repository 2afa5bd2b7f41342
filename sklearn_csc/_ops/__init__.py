"""Array operations. Signals are ``(n, C, *spatial)`` and atoms ``(K, C, *atom)``."""
