"""Why a matrix was refused, and where in it that showed. The host looks at it again for this."""

from typing import Any

import numpy as np

from fdiff._errors import ConvergenceError, FdiffError, NotDifferentiableError, Status
from fdiff._linalg import accuracy, host
from fdiff._linalg.superlu import LU, units
from fdiff.linalg._sparse import Sparse, examined

# With a larger relative error than this, a matrix is called singular.
SINGULAR = 0.01
# A diagonal of this size, in balanced units, gives a singular matrix factors and hides nothing.
_SHIFT = 1e-13


class MatrixError(FdiffError, ValueError):
    """A matrix is not of the kind that a function is defined for."""


def explained(
    where: str, a: Any, definite: bool, error: Any, limit: float, b: Any = 0
) -> Exception:
    values = np.asarray(a.values)
    if isinstance(a, Sparse):
        sparse = Sparse(values, np.asarray(a.indices), a.size)
    else:
        sparse = Sparse(values[values != 0], np.argwhere(values != 0), len(values))
    pattern = host.pattern_of(sparse.size, sparse.indices)
    broken = pattern.given[0][~np.isfinite(sparse.values[pattern.inside])]
    if len(broken) or not np.isfinite(b).all():
        part = f"row {broken[0]} of a" if len(broken) else "b"
        message = f"{where}: {part} holds NaN or infinity.\nCheck how it is computed."
        return ConvergenceError(message, Status.NON_FINITE)
    if error <= limit:
        message = f"{where}: the solution overflows {sparse.values.dtype}.\nChange its units."
        return ConvergenceError(message, Status.NON_FINITE)
    with host.turn():
        return _refusal(where, sparse, definite, float(error), limit)


def cancelled(where: str, error: float) -> Exception:
    return NotDifferentiableError(
        f"{where}: a is too ill-conditioned for a float32 derivative in its entries. Their terms "
        f"cancel, and leave a relative error of about {error:.0e}.\nUse float64, or pass "
        f"rtol={3 * error:.0e} if you need the slope in single entries and not their sum."
    )


def _refusal(where: str, a: Sparse, definite: bool, error: float, limit: float) -> Exception:
    found = examined(a, definite)
    if len(found.lopsided):
        return MatrixError(
            f"{where}: a is not symmetric: row {found.lopsided[0]} differs from that column.\n"
            "Store both triangles. If its symmetric part is meant, pass (a + a.T) / 2."
        )
    if definite and (row := found.factors.indefinite) is not None:
        return ConvergenceError(
            f"{where}: a is not positive definite: the pivot of row {row} is zero "
            "or negative.\nIf it is a Hessian, take it at a minimum. If it is singular, add a "
            "small multiple of the identity.",
            Status.WRONG_CURVATURE,
        )
    dtype = a.values.dtype
    single = np.finfo(dtype).bits == 32
    if found.doubt <= limit:
        cause = "it is too ill-conditioned for float32, and this device has no higher precision"
        return ConvergenceError(
            f"{where}: a is regular, but {cause if single else 'its pivots grow too much'}.\n"
            'Pass a dense matrix as a BCOO, which the host factors, or use method="newton-krylov".'
        )
    if error < SINGULAR:
        cause = f"too ill-conditioned: the relative error is about {error:.0e}, above {limit:.0e}"
        advice = (
            f"Pass rtol={3 * error:.0e} to accept that, or add a small multiple of the identity."
        )
    else:
        cause = f"singular, to within the rounding of its {dtype} entries"
        advice = "Look for a missing boundary condition or a repeated equation. " + (
            "Or add a small multiple of the identity."
            if definite
            else "If the solutions form a family, pick one with eq or pass isolated=False."
        )
        advice += " If it is only ill-conditioned, build it in float64." * single
    return ConvergenceError(
        f"{where}: a is {cause}. Row {_most_dependent(a)} is nearest to depending on the others."
        f"\n{advice}",
        Status.STALLED if error < SINGULAR else Status.SINGULAR,
    )


def _most_dependent(a: Sparse) -> int:
    pattern = host.pattern_of(a.size, a.indices)
    entries = pattern.sums @ a.values
    rows, columns = units(pattern, entries)
    entries[pattern.diagonal] += _SHIFT * pattern.probe * rows / columns
    left = accuracy.weakest(LU(pattern, entries), pattern.probe)[0]
    return int(np.argmax(abs(left) * rows))
