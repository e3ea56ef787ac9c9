"""The choice of a backend, and of the keywords that reach an inner solve."""

from importlib import import_module
from types import ModuleType
from typing import Any

Tree = Any

ACCURACY = ("rtol", "atol", "max_steps", "precision")
_ADAPTERS = {"fdiff": "on_jax", "fdiff.reference": "on_reference"}


def adapter(who: str, backend: ModuleType | None) -> ModuleType:
    """The solvers of `backend`, with the few helpers that depend on how it stores numbers."""
    name = "fdiff" if backend is None else getattr(backend, "__name__", None)
    if name not in _ADAPTERS:
        raise TypeError(f"{who}: backend must be None, fdiff or fdiff.reference, not {backend!r}")
    return import_module(f"fdiff._derived.{_ADAPTERS[name]}")


def only(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def without_aux(f: Any, options: dict[str, Any]) -> Any:
    return (lambda *args: f(*args)[0]) if options.get("has_aux") else f


def check_functions(who: str, **functions: object) -> None:
    for name, f in functions.items():
        if not callable(f):
            raise TypeError(f"{who}: {name} must be a function, not {type(f).__name__}")
