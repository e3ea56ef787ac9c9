"""Probes for perturbation confusion. Each takes an operator `D` and uses only `+` and `*`."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from threading import Event, Thread
from typing import Any, NamedTuple

from fdiff._jaxpr.precision import products
from fdiff.testing._report import Report, Row, describe

# An operator that holds a lock while it runs would block the probes with threads for ever.
_PATIENCE_SECONDS = 20


def audit(D: Callable) -> Report:
    """Probe any operator, called as `D(f)(x)` on Python floats, for perturbation confusion.

    >>> from fdiff import reference
    >>> bool(audit(reference.D)), bool(audit(reference.untagged.D))
    (True, False)

    A row's outcome is "ok", "wrong" for a wrong number, or "refused" for an exception or NaN. A
    refusal is safe, so it passes where an operator may decline: function-valued results, escaped
    perturbations, and a perturbation handed to another thread. Plain nesting has to work.
    """
    if not callable(D):
        raise TypeError(f"audit: D must be a function, not {type(D).__name__}")
    return Report("audit", [_run(probe, D) for probe in _PROBES])


class _Probe(NamedTuple):
    name: str
    run: Callable[[Callable], Any]
    expected: float
    may_refuse: bool = False


def _run(probe: _Probe, D: Callable) -> Row:
    expected = f"{probe.expected:g}"
    try:
        with products("highest"):
            got = float(probe.run(D))
    except Exception as error:
        return Row(probe.name, "refused", probe.may_refuse, expected=expected, note=describe(error))
    if math.isnan(got):
        return Row(probe.name, "refused", probe.may_refuse, got="nan", expected=expected)
    right = math.isclose(got, probe.expected, rel_tol=1e-5, abs_tol=1e-5)
    return Row(probe.name, "ok" if right else "wrong", right, got=f"{got:g}", expected=expected)


def _constant_one(D: Callable) -> Any:
    return D(lambda x: x * D(lambda y: x + y)(1.0))(1.0)


def _deep(D: Callable, depth: int = 5, product: Any = 1.0) -> Any:
    """The mixed partial of (x₁ ⋯ x₅)² at 1, with each variable bound at its own level."""
    if depth == 0:
        return product * product
    return D(lambda x: _deep(D, depth - 1, product * x))(1.0)


def _reentered(D: Callable) -> Any:
    """`_constant_one`, with one derivative function at both levels."""
    outer: list[Any] = []

    def f(x: Any) -> Any:
        if outer:
            return outer[0] + x
        outer.append(x)
        return x * derivative(1.0)

    derivative = D(f)
    return derivative(1.0)


def _shift_derivative(D: Callable) -> Callable:
    """The derivative of shifting a function by u, at u = 0, which is `D` itself."""
    return D(lambda u: lambda f: lambda x: f(x + u))(0.0)


def _shifted_twice(D: Callable) -> Any:
    derive = _shift_derivative(D)
    return derive(derive(_cube))(2.0)


def _cube(x: Any) -> Any:
    return x * x * x


def _escaped(D: Callable, use: Callable) -> Any:
    """A number kept from a finished derivative is, to a later one, a constant or an error."""
    kept = []

    def keep(x: Any) -> Any:
        kept.append(x)
        return x * x

    D(keep)(3.0)
    return D(lambda y: use(kept[0], y))(2.0)


def _after_exception(D: Callable) -> Any:
    def fail(y: Any) -> Any:
        raise LookupError

    def f(x: Any) -> Any:
        with suppress(LookupError):
            D(fail)(1.0)
        return x * D(lambda y: x + y)(1.0)

    return D(f)(1.0)


def _in_thread(thunk: Callable) -> Future:
    future: Future = Future()

    def work() -> None:
        try:
            with products("highest"):
                future.set_result(thunk())
        except Exception as error:
            future.set_exception(error)

    Thread(target=work, daemon=True).start()
    return future


def _interleaved(D: Callable) -> Any:
    """An unrelated derivative in another thread ends between our outer call and our inner one."""
    entered, release = Event(), Event()

    def linger(x: Any) -> Any:
        entered.set()
        release.wait(_PATIENCE_SECONDS)
        return x * x

    def f(x: Any) -> Any:
        release.set()
        other.result(_PATIENCE_SECONDS)
        return x * D(lambda y: x + y)(1.0)

    other = _in_thread(lambda: D(linger)(1.0))
    other.add_done_callback(lambda _: entered.set())
    try:
        entered.wait(_PATIENCE_SECONDS)
        return D(f)(1.0)
    finally:
        release.set()


def _inner_in_thread(D: Callable) -> Any:
    inner = lambda x: _in_thread(lambda: D(lambda y: x * y)(2.0)).result(_PATIENCE_SECONDS)
    return D(lambda x: x * inner(x))(1.0)


_PROBES = (
    _Probe("first derivative", lambda D: D(_cube)(2.0), 12),
    _Probe("second derivative", lambda D: D(D(_cube))(3.0), 18),
    _Probe("closure under addition", _constant_one, 1),
    _Probe("closure under product", lambda D: D(lambda x: x * D(lambda y: x * y)(2.0))(1.0), 2),
    _Probe("closure alone", lambda D: D(lambda x: x + x * D(lambda y: x * x)(1.0))(1.0), 1),
    _Probe("same point", lambda D: D(lambda x: x * D(lambda y: x * y)(x))(3.0), 6),
    _Probe("depth five", _deep, 32),
    _Probe("re-entered function", _reentered, 1),
    _Probe("function-valued result", lambda D: _shift_derivative(D)(_cube)(1.0), 3, True),
    _Probe("function-valued result, nested", _shifted_twice, 12, True),
    _Probe("escaped perturbation", lambda D: _escaped(D, lambda x, y: y * x), 3, True),
    _Probe("escaped perturbation, alone", lambda D: _escaped(D, lambda x, y: x * x), 0, True),
    _Probe("after an exception", _after_exception, 1),
    _Probe("interleaved threads", _interleaved, 1),
    _Probe("inner derivative in a thread", _inner_in_thread, 2, True),
)
