"""Sphinx settings. Build with: sphinx-build -W docs docs/_build"""

import re

project = "sklearn_csc"
copyright = "2027, the sklearn_csc developers"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_heading_anchors = 2
autodoc_typehints = "none"
napoleon_use_ivar = True


def quote_types(app, what, name, member, options, lines):
    """Shapes such as (n_iter_, *atom) would otherwise be read as markup."""
    lines[:] = [re.sub(r"^(\w[\w, ]* : )([^`]*[*_][^`]*)$", r"\1``\2``", line) for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", quote_types, priority=100)
