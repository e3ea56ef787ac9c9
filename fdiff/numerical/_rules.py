"""A black box and its derivatives as constructs.

A derivative of order k has k slots. A slot holds a tangent, or is open: it then stands for every
axis at once. Differentiating adds a slot with a tangent, and transposing opens that slot.

The first argument of each, `doubt`, is `None` except under `propagate`.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fdiff._compile import Construct
from fdiff._errors import NotDifferentiableError
from fdiff._tracing.trees import is_inexact
from fdiff.numerical._callback import on_host, raised_by
from fdiff.numerical._host import Box, Slot

MAX_ORDER = 6


@dataclass(frozen=True)
class Value(Construct):
    """`(doubt, operands) -> outputs`, and after them whether the function raised."""

    box: Box
    compiled = False

    def result(self, doubt: Any, operands: list[Any]) -> list[Any]:
        return [*self.box.layout.structs, jax.ShapeDtypeStruct((), bool)]

    def run(self, doubt: Any, operands: list[Any]) -> list[Any]:
        return on_host(self._evaluate, self.box.layout.structs, operands, self.box)

    def _evaluate(self, lanes: list[list[Any]]) -> list[list[np.ndarray]]:
        return self.box.values(lanes)

    def jvp(self, args: tuple, tangents: tuple) -> tuple[list[Any], list[Any]]:
        outs = self(*args)
        moved, tangent = _moving(self.box, tangents[1])
        if not moved or not any(map(is_inexact, outs)):
            return outs, [None] * len(outs)
        if any(map(jnp.iscomplexobj, outs)):
            raise _no_complex(self.box)
        slopes, _ = Derivative(self.box, (Slot(moved),), site=self.site)(*args, [], tangent)
        pieces = iter(slopes)
        shaped = lambda out: next(pieces).reshape(out.shape).astype(out.dtype)
        return outs, [shaped(out) if is_inexact(out) else None for out in outs]

    def failed(self, args: tuple, outs: list[Any]) -> Any:
        return outs[-1]

    def error(self, args: tuple, outs: list[Any]) -> Exception:
        return raised_by(self.box, self.site)


@dataclass(frozen=True)
class Derivative(Construct):
    """`(doubt, operands, earlier tangents, last tangent or None) -> (blocks, error)`.

    Tangents are flat. The results have an axis for each open slot, then one for the outputs. The
    value comes as a block for each leaf of the box's result, so that reverse mode can leave out a
    leaf that nothing reads: a solver's diagnostics are seldom smooth. An error of minus infinity
    says that the function raised.
    """

    box: Box
    slots: tuple[Slot, ...]
    compiled = False
    takes_none = True

    def result(self, doubt: Any, operands: list[Any], earlier: list[Any], last: Any) -> tuple:
        sizes = [self.box.size(slot.operands) for slot in self.slots if slot.open]
        dtype = jnp.result_type(*filter(is_inexact, self.box.layout.structs))
        table = lambda width: jax.ShapeDtypeStruct((*sizes, width), dtype)
        return list(map(table, self.box.widths.values())), table(self.box.outputs)

    def run(self, doubt: Any, operands: list[Any], earlier: list[Any], last: Any) -> tuple:
        _, table = self.result(doubt, operands, earlier, last)
        arrays = [*operands, *_listed(earlier, last)]
        value, error, raised = on_host(self._evaluate, [table, table], arrays, self.box)
        return self._blocks(value), jnp.where(raised, -jnp.inf, error)

    def truncation(self, args: tuple, outs: tuple) -> tuple:
        return self._blocks(outs[1]), None

    def _blocks(self, table: Any) -> list[Any]:
        return jnp.split(table, np.cumsum(list(self.box.widths.values()))[:-1], -1)

    def _evaluate(self, lanes: list[list[Any]]) -> list[list[np.ndarray]]:
        """Lanes at one point share their samples: those of a Hessian's columns overlap."""
        count = len(self.box.inputs)
        groups: dict[tuple, list[int]] = {}
        tables: dict[int, np.ndarray] = {}
        for k, lane in enumerate(lanes):
            groups.setdefault(tuple(map(id, lane[:count])), []).append(k)
        for group in groups.values():
            tangents = [[np.asarray(v, float) for v in lanes[k][count:]] for k in group]
            found = self.box.derivative(self.slots, lanes[group[0]][:count], tangents)
            tables.update(zip(group, found))
        pairs = (tables[k] for k in range(len(lanes)))
        return [[np.where(np.isinf(error), np.nan, value), error] for value, error in pairs]

    def jvp(self, args: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        doubt, operands, earlier, last = args
        value, error = self(*args)
        given, changes = _listed(earlier, last), [*tangents[2], tangents[3]]
        closed = [k for k, slot in enumerate(self.slots) if not slot.open]
        terms = []
        # The form is symmetric, so any slot can move to the end, where it can be transposed.
        for n, (k, change) in enumerate(zip(closed, changes)):
            if change is not None:
                slots = (*self.slots[:k], *self.slots[k + 1 :], self.slots[k])
                others = [*given[:n], *given[n + 1 :]]
                terms.append(replace(self, slots=slots)(doubt, operands, others, change)[0])
        moved, tangent = _moving(self.box, tangents[1])
        if moved:
            terms.append(self._raised(moved)(doubt, operands, given, tangent)[0])
        if tangents[0] is not None:
            terms.append(self._blocks(Doubt()(error, tangents[0])))
        sums = [sum(blocks[1:], blocks[0]) for blocks in zip(*terms)]
        return (value, error), (sums or [None] * len(value), None)

    def _raised(self, moved: tuple[int, ...]) -> "Derivative":
        limit = MAX_ORDER if self.box.settings.options.method == "adaptive" else 4
        if len(self.slots) >= limit + (self.box.settings.jacobian is not None):
            raise NotDifferentiableError(
                f"the black box {self.box.name} at {self.site} is differentiated more than {limit} "
                "times, where finite differences keep too few digits.\nWrite it with jax.numpy."
            )
        return replace(self, slots=(*self.slots, Slot(moved)))

    def transpose(self, args: tuple, cotangent: tuple) -> Any:
        doubt, operands, earlier, last = args
        slots = (*self.slots[:-1], self.slots[-1]._replace(open=True))
        given = [ct for ct in cotangent[0] if ct is not None]
        if not given:
            return jnp.zeros_like(last)
        unused = {k for k, ct in zip(self.box.widths, cotangent[0]) if ct is None}
        box = replace(self.box, unused=self.box.unused | unused)
        blocks, _ = replace(self, box=box, slots=slots)(doubt, operands, earlier, None)
        table, weights = jnp.concatenate(blocks, -1), jnp.concatenate(given, -1)[..., None, :]
        return (table * weights).sum((*range(table.ndim - 2), -1)).astype(last.dtype)

    def failed(self, args: tuple, outs: tuple) -> Any:
        return jnp.isinf(outs[1]).any()

    def error(self, args: tuple, outs: tuple) -> Exception:
        if np.isneginf(outs[1]).any():
            return raised_by(self.box, self.site)
        which, advice = "", "Look at it with fdiff.numerical.D, or pass jacobian= or step=."
        lost = np.isinf(np.asarray(outs[1])).reshape(-1, self.box.outputs).any(0)
        if not lost.all():
            which = f"number {lost.argmax()} in the flattened result of "
            advice += " If that number is not needed, do not return it."
        return NotDifferentiableError(
            f"finite differences found no derivative of order {len(self.slots)} for {which}the "
            f"black box {self.box.name} at {self.site}: it jumps, is singular or varies too fast "
            f"there, or cannot be evaluated on either side.\n{advice}"
        )


@dataclass(frozen=True)
class Doubt(Construct):
    """`(error, t) -> error * eps * t[0] + t[1]`, whose transpose adds absolute values.

    Reverse mode therefore sums |sensitivity| * error over every use: the worst case of the signs.
    Error bars vary erratically from point to point. Scaled by `eps` beside the smooth sum in
    `t[1]`, they do not draw an integrator into resolving that.
    """

    def run(self, error: Any, t: Any) -> Any:
        return (error * jnp.finfo(t.dtype).eps * t[0] + t[1]).astype(error.dtype)

    def transpose(self, args: tuple, cotangent: Any) -> Any:
        error, t = args
        worst = jnp.where(cotangent == 0, 0, abs(cotangent) * error).sum().astype(t.dtype)
        return jnp.array([worst * jnp.finfo(t.dtype).eps, abs(cotangent).sum()], t.dtype)


def _listed(earlier: list[Any], last: Any) -> list[Any]:
    return [*earlier, *([] if last is None else [last])]


def _moving(box: Box, tangents: list[Any]) -> tuple[tuple[int, ...], Any]:
    """The operands that have a tangent, and those tangents as one vector."""
    moved = tuple(i for i, t in enumerate(tangents) if t is not None and box.size([i]))
    if any(jnp.iscomplexobj(tangents[i]) for i in moved):
        raise _no_complex(box)
    return moved, jnp.concatenate([jnp.ravel(tangents[i]) for i in moved]) if moved else None


def _no_complex(box: Box) -> Exception:
    return NotDifferentiableError(
        f"the black box {box.name} has a complex input or output, which finite differences do not "
        "support.\nPass and return the real and imaginary parts."
    )
