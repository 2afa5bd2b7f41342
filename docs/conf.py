"""Sphinx settings. Build with: sphinx-build -W docs docs/_build

That runs the gallery, for some minutes. To leave its pictures out, add -D plot_gallery=0.
"""

import re

project = "sklearn_csc"
copyright = "2027, the sklearn_csc developers"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build"]
myst_heading_anchors = 2
autodoc_typehints = "none"
napoleon_use_ivar = True
sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "filename_pattern": r"\.py$",
    "ignore_pattern": r"benchmarks|training",
    "within_subsection_order": "ExampleTitleSortKey",
    "write_computation_times": False,
    "download_all_examples": False,
}


def escape_shapes(app, what, name, member, options, lines):
    """Shapes such as (n_iter_, *atom) would otherwise be read as markup."""
    for number, line in enumerate(lines):
        parts = line.split("``")
        parts[::2] = [re.sub(r"(?<=[ (])\*(?=\w)|(?<=\w)_(?=,)", r"\\\g<0>", p) for p in parts[::2]]
        lines[number] = "``".join(parts)


def setup(app):
    app.connect("autodoc-process-docstring", escape_shapes, priority=100)
