"""The host's half of `"newton-sparse"`, in double precision: the sparse twin of `dense`.

Each public function takes a matrix, does what work it can ahead, and returns a function of a
vector. `eps` is the precision of the matrix's entries.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.sparse.linalg import SuperLU, splu

# A pivot is taken from the diagonal, which keeps the factors sparse, unless it is smaller than
# this share of its column's largest entry.
_DIAGONAL_SHARE = 0.01
_TRUST_REGION_ROUNDS = 60


def _length(v: np.ndarray) -> float:
    return linalg.norm(v, check_finite=False)


def _nonzero(scale: Any) -> np.ndarray:
    return np.where(scale > 0, scale, 1)


def _largest(matrix: csr_array, axis: int) -> np.ndarray:
    return abs(matrix).max(axis).toarray().ravel()


def _scattered(n: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, n)


def _equilibrated(matrix: csr_array) -> tuple[csr_array, np.ndarray, np.ndarray]:
    """The matrix with its rows, then its columns, divided by their largest entries; and those."""
    rows = _nonzero(_largest(matrix, 1))
    matrix = diags_array(1 / rows) @ matrix
    columns = _nonzero(_largest(matrix, 0))
    return matrix @ diags_array(1 / columns), rows, columns


def _factored(matrix: csr_array, share: float, ordering: str) -> SuperLU | None:
    """`None` if a pivot is exactly zero."""
    options = {"SymmetricMode": ordering != "COLAMD"}
    try:
        return splu(matrix.tocsc(), ordering, share, options=options)
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return None


def _lu(matrix: csr_array) -> SuperLU | None:
    """The factors of an equilibrated matrix."""
    # Minimum degree halves the fill, as long as the pivots stay on the diagonal.
    if (np.abs(matrix.diagonal()) >= 0.5).all() and not _has_long_lines(matrix):
        return _factored(matrix, _DIAGONAL_SHARE, "MMD_AT_PLUS_A")
    return _factored(matrix, _DIAGONAL_SHARE, "COLAMD")


def _has_long_lines(matrix: csr_array) -> bool:
    """Whether a row or column is so long that minimum degree would take quadratic time."""
    longest = max(np.diff(matrix.indptr).max(), np.bincount(matrix.indices, minlength=1).max())
    return longest > 10 * matrix.shape[0] ** 0.5


def _cholesky(matrix: csr_array) -> SuperLU | None:
    """The factors of a symmetric matrix, if it is positive definite: if all pivots are positive."""
    if not (matrix.diagonal() > 0).all():
        return None
    factors = _factored(matrix, 0.0, "COLAMD" if _has_long_lines(matrix) else "MMD_AT_PLUS_A")
    if factors is None or (factors.perm_r != factors.perm_c).any():
        return None
    return factors if (factors.U.diagonal() > 0).all() else None


def _has_rank(factors: SuperLU | None, eps: float) -> bool:
    """Whether no pivot of a matrix with entries of size one is lost in rounding."""
    if factors is None:
        return False
    return bool((np.abs(factors.U.diagonal()) > 4 * eps * factors.shape[0] ** 0.5).all())


def _shifted(matrix: csr_array, shift: float) -> csr_array:
    return matrix + shift * eye_array(matrix.shape[0], format="csr")


def _refined(matrix: csr_array, factors: SuperLU | None, b: np.ndarray) -> np.ndarray:
    """The solution, with the digits won back that preferring the diagonal may have cost."""
    if factors is None:
        return np.full_like(b, np.nan)
    x = factors.solve(b)
    return x + factors.solve(b - matrix @ x)


def solver(matrix: csr_array, eps: float, accuracy: float) -> Callable:
    """`b ->` the solution, and whether its estimated relative error is within `accuracy`."""
    matrix, rows, columns = _equilibrated(matrix)
    factors, sizes, signs = _lu(matrix), abs(matrix), _scattered(len(rows))
    regular = _has_rank(factors, eps)

    def solve(b: np.ndarray) -> tuple:
        x = _refined(matrix, factors, b / rows)
        if factors is None or not regular:
            return x, False
        # The residual may round to zero, so the error estimate adds a rounding's worth to it.
        error = factors.solve(b / rows - matrix @ x + eps * (sizes @ np.abs(x)) * signs / 2)
        return x / columns, _length(error) <= accuracy * _length(x)

    return solve


def plane(jacobian: csr_array, eps: float) -> Callable:
    """`residual ->` Newton's step, Cauchy's, the rows' sizes; solved, convex, singular."""
    matrix, rows, columns = _equilibrated(jacobian)
    factors, weighted = _lu(matrix), matrix @ diags_array(columns)
    empty, regular = _largest(matrix, 1) == 0, _has_rank(factors, eps)
    if not regular:
        # With a shift, the step is short where the system is consistent and long where it is not.
        matrix = _shifted(matrix, eps**0.5)
        factors = _lu(matrix)

    def model(r: np.ndarray) -> tuple:
        target = -r / rows
        step = _refined(matrix, factors, target) / columns
        downhill = weighted.T @ target
        downhill = downhill / _nonzero(_length(downhill))
        image = weighted @ downhill
        cauchy = downhill * (target @ image) / _nonzero(image @ image)
        finite = np.isfinite(step).all()
        solved = finite and not target[empty].any()
        return step if finite else cauchy, cauchy, rows, solved, True, not regular

    return model


def bowl(hessian: csr_array, eps: float) -> Callable:
    """`gradient ->` Newton's step; solved, convex, singular."""
    hessian = (hessian + hessian.T) / 2
    diagonal = np.abs(hessian.diagonal())
    scale = np.sqrt(np.where(diagonal > 0, diagonal, _nonzero(abs(hessian).max())))
    matrix = diags_array(1 / scale) @ hessian @ diags_array(1 / scale)
    factors = _cholesky(matrix)
    if not (regular := _has_rank(factors, eps)):
        factors = _cholesky(_shifted(matrix, eps**0.5))

    def model(gradient: np.ndarray) -> tuple:
        if factors is None:
            return 0, False, False, True
        step = -factors.solve(gradient / scale) / scale
        return step, not gradient[diagonal == 0].any(), True, not regular

    return model


def trust_region(hessian: csr_array) -> Callable:
    """`gradient ->` nearly the minimum of the quadratic model in the unit ball."""
    hessian = (hessian + hessian.T) / 2

    def step(gradient: np.ndarray) -> tuple:
        size = float(_nonzero(max(abs(hessian).sum(1).max(), _length(gradient))))
        return (_within_ball(hessian / size, gradient / size),)

    return step


def _within_ball(hessian: csr_array, gradient: np.ndarray) -> np.ndarray:
    """-(H + shift)^-1 g, for a shift that Moré and Sorensen's iteration keeps in a bracket.

    Neither the gradient's length nor an eigenvalue exceeds one, so the shift is at most two.
    """
    low, high = max(0.0, -hessian.diagonal().min()), 2.0
    shift, best = low, -gradient / _nonzero(_length(gradient))
    lowest = _scattered(len(gradient))
    for _ in range(_TRUST_REGION_ROUNDS):
        guess = np.nan
        if (factors := _cholesky(_shifted(hessian, shift))) is None:
            low = shift
        else:
            step = -factors.solve(gradient)
            length = _length(step)
            best = step / max(length, 1)
            if abs(length - 1) < 0.1 or (length < 1 and shift == 0):
                break
            unit = step / length
            guess = shift + (length - 1) / (unit @ factors.solve(unit))
            low, high = (shift, high) if length > 1 else (low, shift)
            if length < 1:
                # At a saddle the gradient says nothing; spend the rest on negative curvature.
                for _ in range(3):
                    lowest = factors.solve(lowest)
                    lowest /= _length(lowest)
                curvature, slant = lowest @ (hessian @ lowest), step @ lowest
                reach = np.copysign(np.sqrt(slant**2 + 1 - length**2), slant) - slant
                low = max(low, -curvature)
                if reach**2 * (curvature + shift) <= 0.1 * (shift - gradient @ step):
                    return step + reach * lowest
        shift = guess if low < guess < high else max(np.sqrt(low * high), low + (high - low) / 1e3)
    return best
