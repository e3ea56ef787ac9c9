"""Perturbation safety of derivative operators

`fdiff.testing.audit` runs on each library's scalar derivative. A cell is "ok", "refused" (an
exception or NaN), or the wrong number that came back. The untagged operator is the faulty one from
Siskind and Pearlmutter's paper, as a control. A library that is not installed has no column.
"""

from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec

import jax

import fdiff
from experiments.harness import report
from fdiff import reference
from fdiff.testing import audit


def jax_forward(f: Callable) -> Callable:
    return lambda x: jax.jvp(f, (x,), (jax.numpy.ones_like(x),))[1]


def torch_reverse(f: Callable) -> Callable:
    import torch

    tensor = lambda x: x if torch.is_tensor(x) else torch.tensor(x, dtype=torch.float64)
    return lambda x: torch.func.grad(lambda x: tensor(f(x)))(tensor(x))


def operators() -> dict[str, Callable]:
    found = {
        "fdiff": fdiff.D,
        "fdiff.reference": reference.D,
        "JAX jvp": jax_forward,
        "JAX grad": jax.grad,
    }
    if find_spec("autograd"):
        import autograd

        found[f"autograd {version('autograd')} grad"] = autograd.grad
    if find_spec("torch"):
        found[f"PyTorch {version('torch')} func.grad"] = torch_reverse
    return found | {"untagged": reference.untagged.D}


def main() -> None:
    reports = {name: audit(D) for name, D in operators().items()}
    cell = lambda row: f"**{row.got}**" if row.outcome == "wrong" else row.outcome
    table = [
        {"probe": rows[0].name, "right": rows[0].expected} | dict(zip(reports, map(cell, rows)))
        for rows in zip(*reports.values())
    ]
    report("audit", {"Outcome of each probe": table})
    for name in ("fdiff", "fdiff.reference"):
        assert reports[name], reports[name]


if __name__ == "__main__":
    main()
