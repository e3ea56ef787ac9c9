"""One program on the reference backend and on JAX, compared."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, islice
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fdiff
from fdiff import reference
from fdiff._jaxpr.precision import products, roundoff
from fdiff._tracing.closures import stage
from fdiff._tracing.trees import PyTree, is_array, split
from fdiff.testing._explain import explainer
from fdiff.testing._report import Report, Row, describe

Entries = dict[str, Any]  # The path of each scalar in a result -> that scalar.


def cross_check(
    program: Callable,
    *args: Any,
    expected: PyTree = None,
    rtol: float | None = None,
    atol: float | None = None,
    jit: bool = True,
    devices: Sequence[Any] | None = None,
) -> Report:
    """Run `program(ad, *args)` with `ad` the reference, then `fdiff` eager and compiled.

    >>> def slope_of_root(ad, p):
    ...     return ad.D(lambda p: ad.root(lambda x: x * x - p, 1.0))(p)
    >>> bool(cross_check(slope_of_root, 4.0, expected=0.25))
    True

    Results are compared with `expected`, or else with the reference's; NaN agrees only with an
    expected NaN. The tolerances default to about half the digits of each row's dtype. `devices`
    lists devices or platform names, by default one of each kind present. The reference gets arrays
    as lists, and JAX gets other real numbers as floats. Only floating arguments are traced.

    A row of JAX's that differs fails, with the outcome "rounding" and the line to blame if
    `numerical.rounding` explains the difference, and otherwise "wrong".

    Matrix products run at full float32, unless they name a precision or
    `jax_default_matmul_precision` is set. The tolerances follow any coarser rounding that is left.
    """
    if not callable(program):
        raise TypeError(f"cross_check: program must be a function, not {type(program).__name__}")
    for keyword, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, Real) and not value < 0):
            raise ValueError(f"cross_check: {keyword} must be a non-negative number, not {value!r}")
    name = getattr(program, "__name__", "program")
    runs = [_on_reference(program, args)]
    for device in _devices(devices):
        with jax.default_device(device), products("highest"):
            runs += _on_jax(program, args, device, jit)
    standard = _Standard(
        runs[0].entries if expected is None else _entries(expected),
        is_given=expected is not None,
        eps=max(map(_eps, _dtypes(args)), default=0.0),
        rtol=rtol,
        atol=atol,
    )
    return Report(f"cross_check of {name}", [standard.judge(name, run) for run in runs])


@dataclass(frozen=True)
class _Run:
    backend: str
    device: str
    dtype: str
    eps: float
    entries: Entries | None
    error: str = ""
    # The epsilon of any coarser arithmetic on the way.
    rounding: float = 0.0
    # From how far some entries are off, an outcome and a remark.
    explain: Callable[[Entries], tuple[str, str]] = lambda gaps: ("wrong", "")


def _on_reference(program: Callable, args: tuple) -> _Run:
    listed = jax.tree.map(lambda x: x.tolist() if hasattr(x, "tolist") else x, args)
    try:
        entries = _entries(program(reference, *listed))
    except Exception as error:
        return _Run("reference", "cpu", "float64", _eps(float), None, describe(error))
    kinds = {type(x).__name__ for x in entries.values() if _is_number(x)} - {"int", "float"}
    return _Run("reference", "cpu", min(kinds, default="float64"), _eps(float), entries)


def _on_jax(program: Callable, args: tuple, device: Any, jit: bool) -> Iterator[_Run]:
    def placed(x: Any) -> Any:
        if isinstance(x, jax.Array | np.ndarray | np.generic) and is_array(x):
            return jax.device_put(x, device)
        return float(x) if isinstance(x, Real) and not isinstance(x, int) else x

    floats, frame = split(jax.tree.map(placed, args))
    # A frame lets strings and None in the result leave a compiled function.
    eager = lambda floats: split(program(fdiff, *frame.fill(floats)))
    compiled, rounding = jax.jit(eager), 0.0
    if jit:
        with suppress(Exception):  # The compiled row will report it.
            rounding = roundoff([stage(compiled, floats)])
    # NumPy's arrays are left as they are, to show whether they are rounded on their way in.
    given = [
        x if isinstance(x, np.ndarray | np.generic) else y for x, y in zip(frame.pick(args), floats)
    ]
    explain = partial(_explained, cache(partial(_explainer, compiled)), given, device)
    for backend in ("jax eager", "jax jit") if jit else ("jax eager",):
        leaves, entries, failure = floats, None, ""
        try:
            leaves, out = compiled(floats) if backend == "jax jit" else eager(floats)
            entries = _entries(out.fill(leaves))
        except Exception as error:
            failure = describe(error)
        dtype = max(map(jnp.result_type, leaves or [float]), key=_eps)
        where = backend, device.platform, dtype.name, _eps(dtype)
        yield _Run(*where, entries, failure, rounding, explain)


def _explainer(compiled: Callable, paths: tuple[str, ...]) -> Callable:
    def differing(floats: list[Any]) -> Any:
        leaves, out = compiled(floats)
        starts = accumulate(map(jnp.size, leaves), initial=0)
        places = [k + np.arange(y.size).reshape(y.shape) for y, k in zip(leaves, starts)]
        indices = _entries(out.blank().fill(places))
        return jnp.concatenate(list(map(jnp.ravel, leaves)))[np.array([indices[p] for p in paths])]

    return explainer(differing)


def _explained(explainers: Callable, floats: list, device: Any, gaps: Entries) -> tuple[str, str]:
    with jax.default_device(device), products("highest"):
        return explainers(tuple(gaps))(list(gaps.values()), floats)


def _devices(wanted: Sequence[Any] | None) -> list[Any]:
    if wanted is None:
        present = list(jax.local_devices())
        with suppress(RuntimeError):  # JAX_PLATFORMS may exclude the CPU.
            present += jax.local_devices(backend="cpu")
        kinds = {device.device_kind: device for device in reversed(present)}
        return list(reversed(kinds.values()))
    if not isinstance(wanted, tuple | list) or not wanted:
        raise TypeError(f"cross_check: devices must be a non-empty list, not {wanted!r}")
    return list(map(_device, wanted))


def _device(wanted: Any) -> Any:
    if isinstance(wanted, jax.Device):
        return wanted
    if not isinstance(wanted, str):
        raise TypeError(f"cross_check: devices must hold devices or platform names, not {wanted!r}")
    try:
        return jax.local_devices(backend=wanted)[0]
    except RuntimeError as error:
        raise ValueError(f"cross_check: devices names {wanted!r}, which is not present") from error


@dataclass(frozen=True)
class _Standard:
    """What each run should give, and how closely. `eps` is the precision of the arguments."""

    entries: Entries | None
    is_given: bool
    eps: float
    rtol: float | None
    atol: float | None

    def judge(self, name: str, run: _Run) -> Row:
        row = partial(Row, name, backend=run.backend, device=run.device, dtype=run.dtype)
        if run.entries is None:
            return row("error", False, note=run.error)
        got = _shown(run.entries)
        if self.entries is None:
            return row("unchecked", False, got=got, note="the reference gave nothing to compare")
        row = partial(row, got=got, expected=_shown(self.entries))
        if unmatched := run.entries.keys() ^ self.entries.keys():
            return row("wrong", False, note=f"the structures differ at result{min(unmatched)}")
        misses = self.misses(run.entries, self.entries, max(run.eps, self.eps), run.rounding)
        if not misses:
            return row("ok", True)
        path, (found, want) = next(iter(misses.items()))
        note = f"result{path} is {found}" + (f", not {want}" if want == want else "")
        gap = lambda a, b: abs(a - float(b)) if isinstance(a, float) and _is_number(b) else math.inf
        outcome, remark = run.explain({path: gap(*pair) for path, pair in misses.items()})
        return row(outcome, False, note=note + remark)

    def misses(self, got: Entries, expected: Entries, eps: float, rounding: float) -> Entries:
        """The entries that differ, each with what was expected."""
        sizes = (abs(want) for want in expected.values() if _is_number(want) and want - want == 0)
        coarse = rounding and rounding ** (2 / 3) * float(max(sizes, default=0))
        rtol = max(eps, rounding) ** 0.5 if self.rtol is None else self.rtol
        atol = eps ** (2 / 3) + coarse if self.atol is None else self.atol
        pairs = {path: (got[path], want) for path, want in expected.items()}
        return {path: pair for path, pair in pairs.items() if not self.agree(*pair, rtol, atol)}

    def agree(self, got: Any, want: Any, rtol: float, atol: float) -> bool:
        if not (_is_number(got) and _is_number(want)):
            # The derivative of an integer is None on JAX, and 0 on the reference.
            return got == want or (got is None and not self.is_given and want == 0)
        if want != want:
            return self.is_given and got != got
        if isinstance(got, float) or isinstance(want, float):
            got, want = float(got), float(want)
        return got == want or abs(got - want) <= atol + rtol * abs(want) < math.inf


def _entries(result: PyTree) -> Entries:
    """Arrays, tuples and lists all count as sequences, so the backends' results line up."""
    entries: Entries = {}
    for path, leaf in jax.tree.leaves_with_path(result, is_leaf=lambda node: node is None):
        if callable(leaf):
            raise TypeError("cross_check: a function cannot be compared; apply it in the program")
        prefix = jax.tree_util.keystr(path)
        if hasattr(leaf, "tolist"):
            entries |= {prefix + rest: x for rest, x in _entries(leaf.tolist()).items()}
        else:
            entries[prefix] = leaf
    return entries


def _shown(entries: Entries) -> str:
    cells = [f"{float(x):.10g}" if _is_number(x) else repr(x) for x in islice(entries.values(), 4)]
    return ", ".join(cells + ["..."] * (len(entries) > 4))


def _is_number(x: object) -> bool:
    return isinstance(x, Real) and not isinstance(x, bool)


def _dtypes(args: tuple) -> list[Any]:
    return [leaf.dtype for leaf in split(args)[0] if hasattr(leaf, "dtype")]


def _eps(dtype: Any) -> float:
    return float(jnp.finfo(np.dtype(dtype)).eps)
