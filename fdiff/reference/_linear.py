"""Dense linear algebra on lists, for a few dozen unknowns in any number type."""

import math
from itertools import combinations

from fdiff.reference._plain import Number

Vector = list[Number]
Matrix = list[Vector]


def dot(u: Vector, v: Vector) -> Number:
    return sum(a * b for a, b in zip(u, v))


def apply(matrix: Matrix, v: Vector) -> Vector:
    return [dot(row, v) for row in matrix]


def scaled(factor: Number, v: Vector) -> Vector:
    return [factor * a for a in v]


def largest(v: Vector) -> Number:
    return max(map(abs, v), default=0)


def transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix)]


def identity(n: int) -> Matrix:
    return [[int(i == j) for j in range(n)] for i in range(n)]


def inverse(matrix: Matrix, eps: Number) -> Matrix | None:
    """By Gauss-Jordan elimination; `None` if the matrix is singular to the precision `eps`."""
    n = len(matrix)
    if not all(map(any, matrix)):
        return None
    # Scaling the rows first makes the choice of pivots blind to the units of the equations.
    rows = [scaled(1 / largest(row), row + unit) for row, unit in zip(matrix, identity(n))]
    for k in range(n):
        rows[k:] = sorted(rows[k:], key=lambda row: -abs(row[k]))
        if rows[k][k] == 0:
            return None
        pivot = scaled(1 / rows[k][k], rows[k])
        rows = [[a - row[k] * b for a, b in zip(row, pivot)] for row in rows]
        rows[k] = pivot
    result = [row[n:] for row in rows]
    # These terms sum to n, whatever the units. If they are huge, that sum is rounding error.
    terms = [result[i][j] * matrix[j][i] for i in range(n) for j in range(n)]
    return result if all(100 * eps * abs(term) < 1 for term in terms) else None


def eigenpairs(symmetric: Matrix) -> list[tuple[float, Vector]]:
    """Each eigenvalue with its unit vector, in floats, by Jacobi's rotations."""
    a = [[float(entry) for entry in row] for row in symmetric]
    vectors = identity(len(a))
    for _ in range(12):  # A sweep squares the error, so this is ample.
        for p, q in combinations(range(len(a)), 2):
            if abs(a[p][q]) > 1e-17 * math.sqrt(abs(a[p][p] * a[q][q])):
                gap = a[p][p] - a[q][q]
                angle = math.atan(2 * a[p][q] / gap) / 2 if gap else math.pi / 4
                a = _rotated(transposed(_rotated(a, p, q, angle)), p, q, angle)
                a[p][q] = a[q][p] = 0.0
                vectors = _rotated(vectors, p, q, angle)
    return [(a[i][i], vector) for i, vector in enumerate(vectors)]


def _rotated(matrix: Matrix, p: int, q: int, angle: float) -> Matrix:
    cos, sin = math.cos(angle), math.sin(angle)
    rows = list(matrix)
    rows[p] = [cos * a + sin * b for a, b in zip(matrix[p], matrix[q])]
    rows[q] = [cos * b - sin * a for a, b in zip(matrix[p], matrix[q])]
    return rows
