"""The manual's code and the gallery run as written, and docstrings match their signatures."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import sklearn_csc

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text("utf-8")
]
PUBLIC = [getattr(sklearn_csc, name) for name in sklearn_csc.__all__]
PUBLIC = list(filter(callable, PUBLIC))
ESTIMATORS = list(filter(inspect.isclass, PUBLIC))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: None)
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    assert blocks
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_a_gallery_script_shows_a_result(script, capsys, monkeypatch):
    # What a flow learns is tested elsewhere, and a default fit to a photo is slow.
    monkeypatch.setattr("sklearn_csc._inputs.flows._MAX_UPDATES", 20)
    runpy.run_path(str(script), run_name="__main__")
    assert plt.get_fignums() or capsys.readouterr().out


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_every_parameter_is_documented(public):
    section = re.split(r"\n\w+\n-{3,}\n", inspect.getdoc(public))[1]
    headings = [line.split(" : ")[0] for line in section.splitlines() if line[:1].isalpha()]
    assert set(re.findall(r"\w+", " ".join(headings))) == set(inspect.signature(public).parameters)


@pytest.mark.parametrize("public", ESTIMATORS, ids=lambda kind: kind.__name__)
def test_an_estimators_example_gives_what_it_shows(public):
    example = doctest.DocTestParser().get_doctest(public.__doc__, {}, public.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
