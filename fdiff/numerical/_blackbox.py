"""`blackbox`: sorts a call's leaves into operands and constants, and finds the result's shapes."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fdiff._errors import FdiffError
from fdiff._tracing.sites import call_site
from fdiff._tracing.trees import PyTree, is_array, is_concrete, is_inexact, split
from fdiff.numerical._captured import holds_tracer, unwraps_tracer
from fdiff.numerical._host import Box, Constant, Layout, Settings
from fdiff.numerical._options import Options
from fdiff.numerical._rules import Value
from fdiff.numerical._sampler import as_numbers, closure_error

# How many kinds of call one box remembers the result's shapes for.
REMEMBERED = 64


def blackbox(
    f: Callable,
    *,
    result: PyTree = None,
    jacobian: Callable | None = None,
    nan_on: type[Exception] | Sequence[type[Exception]] = (),
    method: str = "adaptive",
    step: float | None = None,
    max_evals: int | None = None,
    workers: Executor | None = None,
    bounds: Sequence[Any] | None = None,
) -> Callable:
    """A deterministic Python function as a JAX function, with numerical derivatives to order 6.

    >>> import math
    >>> slope = jax.jit(jax.grad(lambda x: x * blackbox(math.erf)(x)))(1.0)
    >>> print(f"{slope:.9f}")
    1.257808290

    Floating leaves arrive as NumPy copies, other concrete leaves unchanged. Pass every traced value
    that `f` needs as an argument. `result` is a pytree of arrays or `ShapeDtypeStruct`s like what
    `f` returns; without it, a probing call finds the shapes. `jacobian(*args)` returns a known
    first derivative, as one matrix or laid out as `fdiff.jacobian`'s in all the floating leaves.
    Exceptions in `nan_on`, and arguments outside `bounds`, give NaN. The other keywords are those
    of `fdiff.numerical.D`.
    """
    if not callable(f):
        raise TypeError(f"blackbox: f must be a function, not {type(f).__name__}")
    if jacobian is not None and not callable(jacobian):
        raise TypeError(f"blackbox: jacobian must be a function, not {type(jacobian).__name__}")
    caught = tuple(nan_on) if isinstance(nan_on, Sequence) else (nan_on,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in caught):
        raise TypeError(f"blackbox: nan_on must list exception classes, not {nan_on!r}")
    options = Options("blackbox", method, step, max_evals, workers, bounds)
    settings = Settings(f, jacobian, caught, options)
    declared = None if result is None else _declared(result)
    layouts: dict[Box, Layout] = {}

    @wraps(f, updated=())
    def box(*args: Any, **kwargs: Any) -> PyTree:
        options.limits(args)
        call, operands = _sort(settings, args, kwargs)
        if unwraps_tracer(f):
            raise closure_error(f, call_site())
        known = declared or layouts.get(call)
        # A concrete call is its own probe. A probe also shows whether f uses a tracer it holds.
        if known is None or (not declared and is_concrete(operands)) or holds_tracer(f):
            # Under jit, a jax.numpy call inside f would be staged even on concrete arguments.
            with jax.ensure_compile_time_eval():
                known, outs = _probe(call, operands, known, declared)
            if len(layouts) >= REMEMBERED:
                layouts.clear()
            layouts[call] = known
            if outs is not None and is_concrete(operands):
                return known.tree.unflatten(map(jnp.asarray, outs))
        outs = Value(replace(call, layout=known), site=call_site())(None, operands)
        return known.tree.unflatten(outs[:-1])

    return box


def _sort(settings: Settings, args: tuple, kwargs: dict[str, Any]) -> tuple[Box, list[Any]]:
    travels = lambda leaf: is_inexact(leaf) or isinstance(leaf, jax.core.Tracer)
    operands, frame = split((args, kwargs), travels)
    operands = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in operands]
    inputs = tuple((x.shape, x.dtype) for x in operands)
    constants = tuple(map(Constant, frame.rest))
    return Box(settings, frame.tree, frame.taken, constants, inputs), operands


def _declared(result: PyTree) -> Layout:
    leaves, tree = jax.tree.flatten(result)
    if not all(is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        raise TypeError(f"blackbox: result must hold arrays or ShapeDtypeStructs, not {result!r}")
    leaves = [leaf if hasattr(leaf, "dtype") else np.asarray(leaf) for leaf in leaves]
    return Layout(tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves))


def _probe(
    box: Box, operands: list[Any], known: Layout | None, declared: Layout | None
) -> tuple[Layout, list | None]:
    """The result's layout, and the outputs too if the call that found it was at the real point."""
    values = [x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x for x in operands]
    if all(value is not None for value in values):
        result = box.attempt(values)
        if not isinstance(result, Exception):
            layout = declared or _layout(box, result)
            return layout, replace(box, layout=layout).conform(result)
        if known is None:
            known = _layout(box, _somewhere(box, values))
        return known, replace(box, layout=known).conform(result)
    if declared is None:
        return _layout(box, _somewhere(box, values, keep=True)), None
    try:
        _somewhere(box, values, keep=True)
    except FdiffError:
        raise
    except Exception:  # With result= given, f need not work at made-up points.
        pass
    return declared, None


def _somewhere(box: Box, values: list[Any], keep: bool = False) -> PyTree:
    """The result at an ordinary point: distinct positive numbers, within the bounds."""
    for start, integer in ((0.5, 1), (2.5, 0), (-0.75, 2)):
        guesses = [
            value if keep and value is not None else _guess(shape, dtype, start + k / 64, integer)
            for k, (value, (shape, dtype)) in enumerate(zip(values, box.inputs))
        ]
        try:
            result = box.attempt(box.clipped(guesses))
        except FdiffError:
            raise
        except Exception as error:
            result = error
        if not isinstance(result, Exception):
            return result
    result.add_note(
        "fdiff.blackbox called this function at made-up points to learn the shapes of its result. "
        "Pass result= to give them instead."
    )
    raise result


def _guess(shape: tuple[int, ...], dtype: Any, start: float, integer: int) -> Any:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jnp.broadcast_to(jax.random.key(0), shape)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return np.full(shape, integer, dtype)
    if len(shape) > 1 and shape[-1] == shape[-2]:  # Positive definite, for a factorisation.
        return np.broadcast_to(start * (np.eye(shape[-1]) + 0.25), shape).astype(dtype)
    ramp = np.linspace(0, 0.25, np.prod(shape, dtype=int), endpoint=False)
    return (start + ramp).reshape(shape).astype(dtype)


def _layout(box: Box, result: PyTree) -> Layout:
    leaves, tree = jax.tree.flatten(as_numbers(result))
    for leaf in leaves:
        if not is_array(leaf):
            raise TypeError(f"blackbox: f must return numbers and arrays, not {leaf!r}")
    # A scalar from `math` is a double whatever it was given, so it follows the arguments.
    floats = [dtype for _, dtype in box.inputs if jnp.issubdtype(dtype, jnp.floating)]
    dtypes = [
        jnp.result_type(*floats) if floats and type(leaf) is float else np.asarray(leaf).dtype
        for leaf in leaves
    ]
    return Layout(tree, tuple(zip(map(np.shape, leaves), dtypes)))
