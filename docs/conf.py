"""Sphinx settings. Build with: sphinx-build -W docs docs/_build"""

import re

project = "sklearn_csc"
copyright = "2027, the sklearn_csc developers"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_heading_anchors = 2
autodoc_typehints = "none"
napoleon_use_ivar = True


def escape_shapes(app, what, name, member, options, lines):
    """Shapes such as (n_iter_, *atom) would otherwise be read as markup."""
    for number, line in enumerate(lines):
        parts = line.split("``")
        parts[::2] = [re.sub(r"(?<=[ (])\*(?=\w)|(?<=\w)_(?=,)", r"\\\g<0>", p) for p in parts[::2]]
        lines[number] = "``".join(parts)


def setup(app):
    app.connect("autodoc-process-docstring", escape_shapes, priority=100)
