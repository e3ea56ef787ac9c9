import math
import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import jax
import mpmath
import numpy as np
import pytest

import fdiff
from fdiff import reference as ad

BOTH = pytest.mark.parametrize("mode", ["forward", "reverse"])
UNARY = [name for name in ad.math.__all__ if name not in ("atan2", "maximum", "minimum", "where")]


def test_it_runs_without_jax_or_numpy():
    code = (
        "import sys; sys.modules.update(jax=None, numpy=None)\n"
        "import fdiff\n"
        "ad = fdiff.reference\n"
        "print(ad.D(fdiff.invert(lambda x: 4 * x, backend=ad))(1.0),"
        " fdiff.saddle_point(lambda x, y: (x - 1) * (y - 2), backend=ad))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "0.25 (1.0, 2.0)\n", done.stderr


def test_both_backends_offer_the_same_functions():
    assert ad.math.__all__ == fdiff.math.__all__


@BOTH
@pytest.mark.parametrize("name", UNARY)
def test_slopes_match_mpmath_to_forty_digits(name, mode):
    with mpmath.workdps(50):
        x, exact = mpmath.mpf(3) / 7, abs if name == "abs" else getattr(mpmath, name)
        for order in range(4):
            got = ad.D(getattr(ad.math, name), order=order, mode=mode)(x)
            assert abs(got - mpmath.diff(exact, x, order)) < 1e-40


@pytest.mark.parametrize(
    ("f", "exact"),
    [
        (ad.math.atan2, mpmath.atan2),
        (pow, pow),
        (lambda a, b: 2**a / 3 - b % a + (-a) ** -2 - 1 / +b,) * 2,
    ],
)
def test_binary_hessians_match_mpmath(f, exact):
    with mpmath.workdps(50):
        point = (mpmath.mpf(3) / 7, mpmath.mpf(5) / 4)
        (aa, ab), (ba, bb) = ad.hessian(f, (0, 1))(*point)
        for got, orders in [(aa, (2, 0)), (ab, (1, 1)), (ba, (1, 1)), (bb, (0, 2))]:
            assert abs(got - mpmath.diff(exact, point, orders)) < 1e-40


@BOTH
def test_fractions_stay_exact_beside_ints(mode):
    f = lambda x: x / 3 * ad.D(lambda y: x * y * y + y, mode=mode)(2) + ad.math.maximum(x, x) / x**2
    got = ad.D(f, mode=mode)(Fraction(1, 5))
    assert type(got) is Fraction and got == Fraction(8, 15) + Fraction(1, 3) - 25


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("abs", (0.0,)),
        ("maximum", (1.0, 1.0)),
        ("minimum", (1.0, 1.0)),
        ("maximum", (1.0, 2.0)),
        ("maximum", (1.0, math.nan)),
        ("minimum", (math.nan, 1.0)),
        ("sqrt", (0.0,)),
        ("sqrt", (-1.0,)),
        ("log", (0.0,)),
        ("log", (-1.0,)),
        ("log1p", (-1.0,)),
        ("asin", (2.0,)),
        ("exp", (1e3,)),
        ("sinh", (-1e3,)),
    ],
)
def test_ties_and_domain_edges_are_as_in_jax(name, point):
    argnums = tuple(range(len(point)))
    ours = ad.value_and_grad(getattr(ad.math, name), argnums)(*point)
    theirs = jax.value_and_grad(getattr(fdiff.math, name), argnums)(*point)
    np.testing.assert_array_equal(jax.tree.leaves(ours), jax.tree.leaves(theirs))


def test_powers_at_zero_and_outside_the_reals():
    assert [ad.D(lambda x: x**2.0, order=n)(0.0) for n in range(5)] == [0, 0, 2, 0, 0]
    assert ad.D(lambda b: 0.0**b)(2.0) == 0
    assert math.isnan(ad.D(lambda x: x**0.5)(-1.0))
    assert mpmath.isnan(ad.math.sqrt(mpmath.mpf(-1)))


@BOTH
def test_sharing_is_linear_and_long_chains_do_not_recurse(mode):
    def repeat(step, times):
        return lambda x: ad.while_loop(
            lambda s: s[0] < times, lambda s: (s[0] + 1, step(s[1])), (0, x)
        )[1]

    assert ad.D(repeat(lambda x: x + x, 60), mode=mode)(1) == 2**60
    chain = ad.D(repeat(lambda x: 1.00001 * x, 100_000), mode=mode)
    assert chain(1.0) == pytest.approx(1.00001**100_000)


@BOTH
def test_threads_can_share_one_differentiation(mode):
    def f(x):
        work = lambda k: sum(ad.D(lambda y: k * x * x * y)(1.0) for _ in range(200))
        with ThreadPoolExecutor(4) as pool:
            return sum(pool.map(work, range(4)))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        assert ad.D(f, mode=mode)(1.0) == 2 * 200 * 6
    finally:
        sys.setswitchinterval(interval)


@BOTH
@pytest.mark.parametrize(
    "use",
    [lambda x: x + 1, lambda x: x > 0, ad.D(lambda y: y), lambda x: ad.D(lambda y: x)(1.0)],
)
def test_an_escaped_perturbation_is_an_error(use, mode):
    kept = []
    ad.D(lambda x: kept.append(x) or x, mode=mode)(1.0)
    with pytest.raises(fdiff.NotDifferentiableError, match="escaped"):
        use(kept[0])


def test_rounding_has_no_slope():
    assert ad.D(lambda x: x * (round(x) + math.floor(x) + math.ceil(x) + int(x)))(1.25) == 5


def test_dropping_a_perturbation_is_an_error():
    with pytest.raises(fdiff.NotDifferentiableError, match=r"reference\.math"):
        ad.D(math.sin)(1.0)


@BOTH
def test_trees_and_aux(mode):
    Model = namedtuple("Model", "weight layers")
    f = lambda m, *, scale: (scale * m["b"].weight ** m["b"].layers, {"seen": m["b"].weight})
    both = ad.value_and_grad(f, mode=mode, has_aux=True)
    got = both({"b": Model(2.0, 3), "a": [1.0, "x", None]}, scale=10)
    assert got == ((80, {"seen": 2}), {"b": Model(120, None), "a": [0, None, None]})
    assert type(got[0][1]["seen"]) is float


@BOTH
def test_jacobians_are_laid_out_as_on_jax(mode):
    f = lambda p: {"z": p["b"] * p["a"][0], "y": (p["a"][1] ** 2, True)}
    point = {"b": 2.0, "a": (3.0, 5.0)}
    assert ad.jacobian(f, mode=mode)(point) == fdiff.jacobian(f)(point)
    assert ad.jacobian(f, mode=mode, flat=True)(point) == [[0, 10, 0], [2, 0, 3]]


def test_a_none_tangent_holds_a_number_fixed():
    assert ad.jvp_J(lambda p: p[0] + ad.math.sqrt(p[1][0]))((1.0, [0.0]), (1.0, None)) == (1, 1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ad.D(abs)([1.0]), TypeError, "grad or jacobian"),
        (lambda: ad.grad(sum)(np.ones(2)), TypeError, "ndarray"),
        (lambda: ad.grad(abs)(1j), TypeError, "complex"),
        (lambda: ad.grad(lambda x: (x, x))(1.0), TypeError, "one number"),
        (lambda: ad.grad(abs, 1)(1.0), TypeError, "argnums"),
        (lambda: ad.grad(abs, mode="up"), ValueError, "mode"),
        (lambda: ad.D(abs, order=-1), ValueError, "order"),
        (lambda: ad.jvp_J(sum)((1.0, 2.0), (1.0,)), TypeError, "structures"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
