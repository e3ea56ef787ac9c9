"""Sparse Jacobians and Hessians: the pattern is read from the program, coloured, and filled in."""

from fdiff._sparse.operators import sparse_hessian, sparse_jacobian, sparsity

__all__ = ["sparse_hessian", "sparse_jacobian", "sparsity"]
