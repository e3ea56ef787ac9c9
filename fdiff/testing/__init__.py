"""Checks for derivatives: of a program on both backends, of an operator, and of a JAX function."""

from fdiff.testing._audit import audit
from fdiff.testing._cross_check import cross_check
from fdiff.testing._derivatives import check_derivatives
from fdiff.testing._report import Report

__all__ = ["Report", "audit", "check_derivatives", "cross_check"]
