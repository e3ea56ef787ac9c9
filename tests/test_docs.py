"""The manual covers the package. Its examples run as doctests, and `make docs` checks its links."""

import doctest
import inspect
import re
from enum import Enum
from operator import attrgetter
from pathlib import Path

import pytest

import fdiff
from tests.test_layers import LAYERS

ROOT = Path(__file__).parent.parent
API = (ROOT / "docs" / "api.md").read_text()
PAGES = [
    p for p in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")]) if "pycon" in p.read_text()
]
# The name and the arguments, if any are shown, in the code that starts each entry of the API page.
ENTRIES = [
    entry
    for head in re.findall(r"^- (`.*?`):", API, re.MULTILINE | re.DOTALL)
    for entry in re.findall(r"`([\w.]+)(?:\((.*?)\))?`", head)
]
# These hold JAX's functions and a table of slopes, without docstrings of their own.
ELEMENTARY = ("fdiff.math", "fdiff.reference.math")
# These repeat names, which a section of the page lists without their arguments.
LISTED = {
    **dict.fromkeys(ELEMENTARY, "Elementary functions"),
    "fdiff.reference": "Reference backend",
}


def public(module):
    """(module's name, name, value) for each `__all__`, in public submodules too."""
    for name in module.__all__:
        value = getattr(module, name)
        yield module.__name__, name, value
        if inspect.ismodule(value):
            yield from public(value)


def test_every_public_name_has_a_docstring():
    # A NamedTuple without a docstring gets its signature as one.
    bare = [
        (home, name)
        for home, name, value in public(fdiff)
        if home not in ELEMENTARY and (not value.__doc__ or value.__doc__.startswith(f"{name}("))
    ]
    assert bare == []


def test_the_api_page_has_an_entry_for_each_public_name_and_no_other():
    names = [
        f"{home}.{name}"
        for home, name, value in public(fdiff)
        if home not in LISTED and not inspect.ismodule(value)
    ]
    assert sorted(f"fdiff.{name}" for name, _ in ENTRIES) == sorted(names)


def test_the_api_page_lists_the_repeated_names():
    for module, heading in LISTED.items():
        section = API.partition(f"## {heading}\n")[2].partition("\n## ")[0]
        names = {n for home, n, v in public(fdiff) if home == module and not inspect.ismodule(v)}
        assert set(re.findall(r"`(\w+)`", section)) == names


def test_the_api_page_shows_the_true_signatures():
    for name, arguments in ENTRIES:
        value = attrgetter(name)(fdiff)
        if not arguments:
            assert issubclass(value, Exception | Enum), name
            continue
        true = list(inspect.signature(value).parameters.values())
        shown = eval(f"lambda {arguments.removesuffix(', ...')}: None")
        shown = list(inspect.signature(shown).parameters.values())
        assert shown == [p.replace(annotation=p.empty) for p in true[: len(shown)]], name
        # An ellipsis stands for further keywords, all of them optional.
        rest = true[len(shown) :]
        assert bool(rest) == arguments.endswith("..."), name
        assert all(p.kind == p.VAR_KEYWORD or p.default is not p.empty for p in rest), name


@pytest.mark.parametrize("listing", ["README.md", "mkdocs.yml"])
def test_every_page_is_listed(listing):
    listed = set(re.findall(r"[\w-]+\.md", (ROOT / listing).read_text()))
    assert {page.name for page in (ROOT / "docs").glob("*.md")} - listed == set()


def test_the_architecture_page_lists_the_layers_in_order():
    page = (ROOT / "docs" / "architecture.md").read_text()
    table = page.partition("## Three mechanisms")[0]
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == LAYERS


@pytest.mark.sweep
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_first_example_prints_the_same_in_float32(page, float32):
    example = page.read_text().split("```pycon")[1].partition("```")[0]
    test = doctest.DocTestParser().get_doctest(example, {}, page.name, str(page), 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(test).failed == 0
