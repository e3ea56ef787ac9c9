"""The progress bar of a long solve."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._tracing.closures import Closure, stage


@cache
def progress_bar(name: str, total: int, dtype: Any) -> Closure:
    """`(steps, residual, finished) -> ()`. The same object each time, so as not to recompile."""
    from tqdm.auto import tqdm

    bars: list[tqdm] = []

    def show(steps: Array, residual: Array, finished: Array) -> None:
        if not bars:
            bars.append(tqdm(desc=name, total=total, unit="step"))
        bars[0].set_postfix_str(f"residual {float(residual):.1e}", refresh=False)
        bars[0].update(int(steps) - bars[0].n)
        if finished:
            bars[0].total = bars[0].n
            bars.pop().close()

    def report(steps: Array, residual: Array, finished: Array) -> tuple:
        due = finished | (steps % max(1, total // 1000) == 0)
        lax.cond(due, lambda: jax.debug.callback(show, steps, residual, finished), lambda: None)
        return ()

    return stage(report, *(jax.ShapeDtypeStruct((), t) for t in (jnp.int32, dtype, bool)))
