"""Loads `_context` as soon as JAX is there, without importing JAX for the reference backend."""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any


class _AfterJax:
    """A finder that follows JAX's own import. A mere search for JAX does not use it up."""

    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "jax" or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader.exec_module = partial(self._load, spec.loader.exec_module)
        return spec

    def _load(self, execute: Any, jax: Any) -> None:
        execute(jax)
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        import_module("fdiff._context")


def load_context() -> None:
    if hasattr(sys.modules.get("jax"), "make_user_context"):
        import_module("fdiff._context")
    else:
        sys.meta_path.insert(0, _AfterJax())
