"""Loads `_context` as soon as JAX is there, without importing JAX for the reference backend."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any


class _AfterJax:
    """A finder that only follows JAX's own import, once."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "jax":
            return None
        sys.meta_path.remove(self)
        spec: Any = find_spec(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda jax: (execute(jax), import_module("fdiff._context"))
        return spec


def load_context() -> None:
    if hasattr(sys.modules.get("jax"), "make_user_context"):
        import_module("fdiff._context")
    else:
        sys.meta_path.insert(0, _AfterJax())
