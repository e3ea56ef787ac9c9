"""Jacobians in either mode, of a function `leaves -> (leaves, aux)`, by JAX's complex convention.

JAX takes complex inputs in reverse mode only, and complex outputs in forward mode only. Here both
modes take either, by splitting the numbers into their parts.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Blocks = list[list[Any]]  # One row for each output leaf, of one block for each input leaf.


def forward(f: Callable, xs: list[Any]) -> tuple[Blocks, Any]:
    on_parts = lambda parts: f([_joined(part, 1) for part in parts])
    rows, aux = jax.jacfwd(on_parts, has_aux=True)(list(map(_parts, xs)))
    # JAX's derivative of a real function in x + iy is df/dx - i df/dy.
    return [[_joined(block, -1) for block in row] for row in rows], aux


def reverse(f: Callable, xs: list[Any]) -> tuple[Blocks, Any]:
    def in_parts(xs: list[Any]) -> tuple[Any, Any]:
        ys, aux = f(xs)
        # jacrev fails on a function with no floating output, so that one gets a constant.
        return list(map(_parts, ys)) or {"none": 0.0}, aux

    rows, aux = jax.jacrev(in_parts, has_aux=True)(xs)
    if type(rows) is dict:
        return [], aux
    whole = lambda row: [_joined(pair, 1) for pair in zip(*row)] if type(row) is tuple else row
    return list(map(whole, rows)), aux


def _parts(z: Any) -> Any:
    return (jnp.real(z), jnp.imag(z)) if jnp.iscomplexobj(z) else z


def _joined(parts: Any, sign: int) -> Any:
    if type(parts) is not tuple:
        return parts
    return jax.lax.complex(parts[0], parts[1] if sign > 0 else -parts[1])


JACOBIANS = {"forward": forward, "reverse": reverse}
