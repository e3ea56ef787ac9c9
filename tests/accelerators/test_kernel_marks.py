"""Where XLA's undocumented attributes may go."""

import jax
import jaxlib
import pytest

from fdiff import root
from fdiff._tracing import compat

MARK = "xla_cpu_small_call"
nest = lambda p: root(lambda y: root(lambda x: x * x - y, 1.0) - p, 1.0)
lowered = lambda: jax.jit(lambda p: nest(p)).lower(3.0).as_text()


@pytest.fixture(autouse=True)
def _as_if_tested(monkeypatch):
    monkeypatch.delenv("FDIFF_DISABLE_XLA_ATTRIBUTES", raising=False)
    monkeypatch.setattr(compat, "MARKED_RELEASES", (jax.__version__,))
    monkeypatch.setattr(jaxlib, "__version__", jax.__version__)


def test_an_exported_module_has_none():
    f = jax.jit(nest)
    assert MARK in f.lower(3.0).as_text()
    exported = jax.export.export(f)(3.0)
    assert MARK not in exported.mlir_module()
    assert exported.call(3.0) == pytest.approx(9)


def test_the_switch_turns_them_off(monkeypatch):
    monkeypatch.setenv("FDIFF_DISABLE_XLA_ATTRIBUTES", "1")
    assert MARK not in lowered()


def test_an_untested_release_has_none(monkeypatch):
    monkeypatch.setattr(compat, "MARKED_RELEASES", ())
    assert MARK not in lowered()
