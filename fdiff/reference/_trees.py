"""Numbers in nested tuples, lists and dicts, in the order in which JAX flattens them."""

from collections.abc import Callable, Iterable
from copy import copy
from typing import Any

from fdiff.reference._plain import Number
from fdiff.reference._tags import is_number

Tree = Any


def keep(leaf: Any, *others: Any) -> Any:
    return leaf


def drop(leaf: Any, *others: Any) -> None:
    return None


def map_numbers(f: Callable, tree: Tree, *others: Tree, otherwise: Callable = keep) -> Tree:
    """Apply `f` to each number and its counterparts in `others`, and `otherwise` to other leaves.

    A `None` in `others` stands for `None` at every leaf below it.
    """

    def visit(node: Tree, others: Iterable[Tree], plain_container: bool) -> Tree:
        if not isinstance(node, tuple | list | dict):
            return (f if _is_sensitive(node, plain_container) else otherwise)(node, *others)
        for other in others:
            _check_alike(node, other)
        plain_container = plain_container and type(node) in (tuple, list, dict)
        children = {
            key: visit(node[key], [None if o is None else o[key] for o in others], plain_container)
            for key in _keys(node)
        }
        return _rebuilt(node, children)

    return visit(tree, others, True)


def numbers(tree: Tree) -> list[Number]:
    """The numbers in `tree`."""
    found: list[Number] = []
    map_numbers(found.append, tree)
    return found


def fill(tree: Tree, items: Iterable[Any], otherwise: Callable = keep) -> Tree:
    """`tree` with `items` in place of its numbers."""
    supply = iter(items)
    return map_numbers(lambda _: next(supply), tree, otherwise=otherwise)


def counterparts(tree: Tree, other: Tree) -> list[Number | None]:
    """For each number of `tree`, the number or `None` at the same place in `other`."""
    found: list[Number | None] = []
    map_numbers(lambda _, counterpart: found.append(counterpart), tree, other)
    for counterpart in found:
        if counterpart is not None and not is_number(counterpart):
            raise TypeError(f"the structures differ: a number is paired with {counterpart!r}")
    return found


def _is_sensitive(leaf: object, plain_container: bool) -> bool:
    if isinstance(leaf, int):
        # As on JAX, an int in a named tuple is a count or a flag.
        return plain_container and type(leaf) is int
    if is_number(leaf):
        return True
    if hasattr(leaf, "imag") or hasattr(leaf, "shape"):
        raise TypeError(
            f"fdiff.reference works on real scalars, not on {type(leaf).__name__} values. "
            "Pass an array as a list, and a complex number as a pair."
        )
    return False


def _keys(node: tuple | list | dict) -> list[Any]:
    return sorted(node) if isinstance(node, dict) else list(range(len(node)))


def _check_alike(node: tuple | list | dict, other: Tree) -> None:
    if other is None:
        return
    if not isinstance(other, tuple | list | dict) or _keys(other) != _keys(node):
        raise TypeError(f"the structures differ: {node!r} is paired with {other!r}")


def _rebuilt(node: Tree, children: dict[Any, Tree]) -> Tree:
    if isinstance(node, dict):
        rebuilt = copy(node)
        rebuilt.update(children)
        return rebuilt
    return getattr(node, "_make", type(node))(children.values())
