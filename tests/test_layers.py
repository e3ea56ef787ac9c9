"""The package's imports, read from its source."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "fdiff"

# Each part may import only those after it. `docs/architecture.md` lists them in the same order.
LAYERS = """__main__ testing __init__ _derived _rewrite _quad _ode _switch linalg _solve
    _linalg numerical _sparse _loop kinks _matrix _operators math _taylor _compile _blame _jaxpr
    _device _tracing reference _loading _context _errors""".split()  # noqa: SIM905


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


SOURCES = {module_name(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imported(node, typing_too=True):
    """The full name of everything imported under `node`, inside functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "relative imports would escape these tests"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif typing_too or not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test)):
        for child in ast.iter_child_nodes(node):
            yield from imported(child, typing_too)


def own_modules(names):
    """The modules of fdiff that hold these names."""
    own = (name for name in names if name.partition(".")[0] == "fdiff")
    return {name if name in SOURCES else name.rpartition(".")[0] for name in own}


def layer(module):
    return [*module.split("."), "__init__"][1]


def test_every_part_has_a_layer():
    assert {layer(module) for module in SOURCES} == set(LAYERS)


def test_imports_point_down():
    upward = [
        (module, target)
        for module, tree in SOURCES.items()
        for target in own_modules(imported(tree, typing_too=module != "fdiff"))
        if LAYERS.index(layer(target)) < LAYERS.index(layer(module))
    ]
    assert upward == []


def test_modules_form_no_cycle():
    graph = {name: own_modules(imported(tree, name != "fdiff")) for name, tree in SOURCES.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(SOURCES)


def test_only_the_backend_neutral_parts_use_the_reference():
    users = {
        layer(module)
        for module, tree in SOURCES.items()
        if "reference" in map(layer, own_modules(imported(tree)))
    }
    assert users <= {"__init__", "__main__", "testing", "_derived", "reference"}


@pytest.mark.parametrize("part", ["reference", "_errors"])
def test_the_reference_needs_no_arrays(part):
    names = (name for m, tree in SOURCES.items() if layer(m) == part for name in imported(tree))
    assert not {name.partition(".")[0] for name in names} & {"jax", "numpy", "scipy", "optax"}


def test_no_private_part_of_jax_is_used():
    is_private = lambda name: name.startswith("jax") and "._" in name
    for module, tree in SOURCES.items():
        attributes = (ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Attribute))
        assert not list(filter(is_private, imported(tree))), module
        assert not [name for name in attributes if "._src" in name], module
