"""Removing repeated work from a program.

Each nested `jvp` of scalar code nearly triples it, mostly with copies. Dropping those at every
level keeps the time to trace and compile a nest of solves close to the work that it does.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr

from fdiff._jaxpr.fingerprint import Fingerprint
from fdiff._tracing import compat
from fdiff._tracing.closures import Closure, Program, stage
from fdiff._tracing.trees import PyTree

_COMMUTATIVE = {"add": "add", "add_any": "add", "mul": "mul"}


def simplified(f: Callable, *args: PyTree) -> PyTree:
    """`f(*args)`, computed without repeated or unused equations and multiplications by one."""
    closure = stage(f, *args)
    program, jaxpr = closure.program, closure.program.jaxpr
    same: dict[Any, Any] = {}
    read: Callable = lambda atom: atom if isinstance(atom, Literal) else same.get(atom, atom)
    seen: dict[Hashable, JaxprEqn] = {}
    kept = []
    for eqn in jaxpr.eqns:
        eqn = eqn.replace(invars=list(map(read, eqn.invars)))
        if (operand := _unchanged(eqn)) is not None:
            same[eqn.outvars[0]] = operand
        elif eqn.effects or (twin := seen.setdefault(_key(eqn), eqn)) is eqn:
            kept.append(eqn)
        else:
            same.update(zip(eqn.outvars, twin.outvars))
    jaxpr = compat.rebuilt(jaxpr, jaxpr.invars, kept, list(map(read, jaxpr.outvars)))
    jaxpr, _ = dce_jaxpr(jaxpr, True, instantiate=True)
    return Closure(Program(jaxpr, program.in_tree, program.out_tree), closure.consts)(*args)


def _unchanged(eqn: JaxprEqn) -> Any:
    """The operand that an equation merely passes on, if it does."""
    if eqn.primitive.name == "mul":
        is_one = lambda atom: isinstance(atom, Literal) and np.all(atom.val == 1)
        passed = [a for a, b in (eqn.invars, eqn.invars[::-1]) if is_one(b)]
    else:
        passed = list(eqn.invars) if eqn.primitive.name == "convert_element_type" else []
    strong = lambda atom: atom.aval.update(weak_type=False)
    return next((atom for atom in passed if strong(atom) == strong(eqn.outvars[0])), None)


def _key(eqn: JaxprEqn) -> Hashable:
    name = lambda x: (x.aval.dtype, np.asarray(x.val).tobytes(), x.aval.shape)
    operands = [name(x) if isinstance(x, Literal) else x for x in eqn.invars]
    if eqn.primitive.name in _COMMUTATIVE:
        return _COMMUTATIVE[eqn.primitive.name], frozenset(operands), eqn.outvars[0].aval
    return Fingerprint().equation(eqn, depth=math.inf, hoist=False), *operands
