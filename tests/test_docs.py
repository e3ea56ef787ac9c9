"""The manual covers the package. Its examples run as doctests, and `make docs` checks its links."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import fdiff
from tests.test_layers import LAYERS

ROOT = Path(__file__).parent.parent
API = (ROOT / "docs" / "api.md").read_text()
PAGES = [
    p for p in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")]) if "pycon" in p.read_text()
]
RENDERED = set(re.findall(r"^::: (\S+)$", API, re.MULTILINE))
# These hold JAX's functions and a table of slopes, which the page lists by name.
ELEMENTARY = ("fdiff.math", "fdiff.reference.math")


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


def test_the_api_page_has_every_public_name():
    def is_covered(home, name, value):
        if home in ELEMENTARY:
            return f"`{name}`" in API
        return f"{home}.{name}" in RENDERED or (home in RENDERED and not inspect.ismodule(value))

    assert [entry[:2] for entry in public(fdiff) if not is_covered(*entry)] == []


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
