"""A search for traced values that a function holds without being passed them.

Calling the function usually exposes them. But JAX drops a compiled call whose result no derivative
needs, and `item()` takes an eager tracer's value without complaint. Either would give zero.
"""

import gc
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax

# How many references away from the function the search goes, and how many objects it sees at each.
DEPTH, BREADTH = 8, 256
# Their globals are many, and hold none of the user's values.
_LIBRARIES = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")
_SILENT = {"item", "tolist"}


def holds_tracer(f: Callable) -> bool:
    """Whether `f` can reach a traced value. It may still never use it."""
    return any(isinstance(node, jax.core.Tracer) for node in _reachable(f))


def unwraps_tracer(f: Callable) -> bool:
    """Whether `f`'s own code has both a differentiated value and a call that strips derivatives."""
    while isinstance(f, partial | MethodType):
        f = f.func if isinstance(f, partial) else f.__func__
    if not isinstance(f, FunctionType) or _SILENT.isdisjoint(_names(f.__code__)):
        return False
    tracers = (node for node in _parts(f) if isinstance(node, jax.core.Tracer))
    return any(tracer.to_concrete_value() is not None for tracer in tracers)


def _reachable(f: Callable) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    layer: list[Any] = [f]
    for _ in range(DEPTH):
        seen.update((id(node), node) for node in layer)
        parts = (part for node in layer for part in islice(_parts(node), BREADTH))
        layer = list(islice((part for part in parts if id(part) not in seen), BREADTH))
        yield from layer


def _parts(node: Any) -> Iterable[Any]:
    if isinstance(node, FunctionType):
        names = () if node.__code__.co_filename.startswith(_LIBRARIES) else _names(node.__code__)
        named = [node.__globals__[name] for name in names if name in node.__globals__]
        defaults = [*(node.__defaults__ or ()), *(node.__kwdefaults__ or {}).values()]
        return [*_cells(node), *defaults, *named]
    if isinstance(node, dict):
        return node.values()
    if isinstance(node, list | tuple):
        return node
    return () if isinstance(node, ModuleType | type | jax.core.Tracer) else gc.get_referents(node)


def _cells(f: FunctionType) -> Iterator[Any]:
    for cell in f.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue


def _names(code: CodeType) -> list[str]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]
