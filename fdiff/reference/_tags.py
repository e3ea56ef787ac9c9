"""Numbers that carry perturbations, and the tags that keep those perturbations apart.

To differentiate `f` at `x`, evaluate it at `x + ε` and read off the coefficient of `ε`. When
derivatives nest, several `ε` are about at once, and adding up their coefficients gives nonsense.
So each *call* of an operator makes its own `ε`, a `Tag`, and reads off only that one.

A number under several tags is an onion: the newest tag is the outer layer, and what lies under
it carries only older tags. Each operation peels the newest layer from its arguments, calls itself
on what is left, and wraps the result by the chain rule. That is all of `primitive`, and it serves
both modes, in any mix and to any depth.
"""

import itertools
import math
import operator
from collections.abc import Callable
from numbers import Real
from typing import Any, Self

from fdiff._errors import NotDifferentiableError
from fdiff.reference import _plain
from fdiff.reference._plain import Number

# One counter for all threads, never wound back: no two calls can share a tag.
_serials = itertools.count()


class Tag:
    """The perturbation of one call of an operator. It lives for the length of a `with` block."""

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.live = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.live = False

    def marks(self, x: Number) -> bool:
        """Whether this tag is the outer layer of `x`."""
        return isinstance(x, Perturbed) and x.tag is self

    def peel(self, x: Number) -> Number:
        """`x` without this tag's perturbation. To this tag, older ones are part of a constant."""
        if not isinstance(x, Perturbed):
            return x
        if not x.tag.live or x.tag.serial > self.serial:
            raise _escaped()
        return x.primal if x.tag is self else x

    def chain(self, y: Number, terms: list[tuple[Number, Any]]) -> "Perturbed":
        """Perturb `y`, given a pair `(slope, argument.link)` for each marked argument."""
        raise NotImplementedError


class Forward(Tag):
    """Forward mode. A number's link is its tangent: the number is `primal + link·ε`."""

    def perturb(self, x: Number, tangent: Number) -> "Perturbed":
        return Perturbed(self, x, tangent)

    def chain(self, y: Number, terms: list[tuple[Number, Any]]) -> "Perturbed":
        first, *others = [slope * tangent for slope, tangent in terms]
        return Perturbed(self, y, sum(others, first))

    def tangent(self, y: Number) -> Number:
        return y.link if self.marks(y) else zero_like(y)


class Reverse(Tag):
    """Reverse mode. A number's link is its place on a tape, which records the slopes for later."""

    def __init__(self) -> None:
        super().__init__()
        self.tape: list[list[tuple[Number, int]]] = []

    def perturb(self, x: Number) -> "Perturbed":
        return self.chain(x, [])

    def chain(self, y: Number, terms: list[tuple[Number, Any]]) -> "Perturbed":
        place = len(self.tape)
        self.tape.append(terms)
        # Another thread may have appended in between.
        while self.tape[place] is not terms:
            place += 1
        return Perturbed(self, y, place)

    def sensitivities(self, seeds: list[tuple[Number, Number]], xs: list[Number]) -> list[Number]:
        """The sensitivity of each of `xs`, given `(result, its sensitivity)` pairs."""
        totals: dict[int, Number] = {}
        for y, seed in seeds:
            if self.marks(y):
                totals[y.link] = totals.get(y.link, 0) + seed
        # A number's uses come after it on the tape, so its total is complete when the sweep
        # reaches it: one visit each, however often it was shared, and no recursion.
        for place in reversed(range(len(self.tape))):
            if place in totals:
                for slope, argument in self.tape[place]:
                    totals[argument] = totals.get(argument, 0) + slope * totals[place]
        return [totals.get(x.link, 0) for x in xs]


def primitive(evaluate: Callable, *slopes: Callable) -> Callable:
    """Teach perturbations to a function of plain numbers.

    There is one slope for each argument, a function of all the arguments and the result. Slopes
    are themselves written with primitives, so they can be differentiated in turn.
    """

    def apply(*xs: Number) -> Number:
        tag = None
        for x in xs:
            if isinstance(x, Perturbed) and (tag is None or x.tag.serial > tag.serial):
                tag = x.tag
        if tag is None:
            return evaluate(*xs)
        primals = [tag.peel(x) for x in xs]
        y = apply(*primals)
        return tag.chain(y, [(d(*primals, y), x.link) for d, x in zip(slopes, xs) if tag.marks(x)])

    return apply


def plain(x: Number) -> Number:
    """`x` without any perturbation."""
    while isinstance(x, Perturbed):
        x = x.tag.peel(x)
    return x


def one_like(x: Number) -> Number:
    """1 in the number type of `x`, so that exact and high-precision numbers stay so."""
    return plain(x) ** 0


def zero_like(x: Number) -> Number:
    return 0 * one_like(x)


def is_number(x: object) -> bool:
    # The usual types come first, as the test against an abstract class is slow.
    return isinstance(x, (float, Perturbed, int, Real))


def _escaped() -> NotDifferentiableError:
    return NotDifferentiableError(
        "a perturbation escaped from its derivative operator: a number computed inside the "
        "differentiated function was stored, and used outside it.\n"
        "Return the number instead, as part of the result or with has_aux=True."
    )


add = primitive(operator.add, lambda a, b, y: 1, lambda a, b, y: 1)
subtract = primitive(operator.sub, lambda a, b, y: 1, lambda a, b, y: -1)
multiply = primitive(operator.mul, lambda a, b, y: b, lambda a, b, y: a)
divide: Callable = primitive(
    _plain.divide, lambda a, b, y: divide(one_like(y), b), lambda a, b, y: -divide(y, b)
)
log = primitive(_plain.elementary("log"), lambda x, y: divide(1, x))
power: Callable = primitive(
    _plain.power,
    # The tests keep 0 * inf out of the slopes of a**0 and 0**b.
    lambda a, b, y: 0 if b == 0 and a == 0 else b * power(a, b - 1),
    lambda a, b, y: 0 if a == 0 else y * log(a * one_like(y)),
)
floor_divide = primitive(_plain.floor_divide, lambda a, b, y: 0, lambda a, b, y: 0)
absolute = primitive(abs, lambda x, y: 1 if x >= 0 else -1)


def _method(operation: Callable) -> Callable:
    return lambda self, other: operation(self, other) if is_number(other) else NotImplemented


def _methods(operation: Callable) -> tuple[Callable, Callable]:
    return _method(operation), _method(lambda self, other: operation(other, self))


def _comparison(compare: Callable) -> Any:
    return _method(lambda a, b: compare(plain(a), plain(b)))


def _of_plain(f: Callable) -> Any:
    return lambda self, *args: f(plain(self), *args)


class Perturbed:
    """`primal` under the perturbation `tag`. What `link` holds is the tag's business."""

    __slots__ = ("link", "primal", "tag")

    def __init__(self, tag: Tag, primal: Number, link: Any) -> None:
        self.tag, self.primal, self.link = tag, primal, link

    __add__, __radd__ = _methods(add)
    __sub__, __rsub__ = _methods(subtract)
    __mul__, __rmul__ = _methods(multiply)
    __truediv__, __rtruediv__ = _methods(divide)
    __pow__, __rpow__ = _methods(power)
    __floordiv__, __rfloordiv__ = _methods(floor_divide)
    __mod__, __rmod__ = _methods(lambda a, b: a - floor_divide(a, b) * b)
    __abs__ = absolute

    def __neg__(self) -> Number:
        return -1 * self

    def __pos__(self) -> Number:
        return self

    # An infinitesimal never changes which way a program branches.
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    # These are constant between their jumps, so the perturbation has no effect on them.
    __bool__, __int__, __round__ = _of_plain(bool), _of_plain(int), _of_plain(round)
    __floor__, __ceil__ = _of_plain(math.floor), _of_plain(math.ceil)
    __format__ = _of_plain(format)

    def __float__(self) -> float:
        raise NotDifferentiableError(
            f"converting {plain(self)} to a float would drop its derivative.\n"
            "Use fdiff.reference.math in place of float(), math, mpmath or NumPy."
        )

    def __repr__(self) -> str:
        return f"<{self.primal!r} under tag {self.tag.serial}>"
