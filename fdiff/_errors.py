"""Exceptions, warnings and the statuses of solves. Imports nothing, so both backends share it."""

from enum import IntEnum


class Status(IntEnum):
    """How a solve or an integration ended. Later releases may add members."""

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NON_FINITE = 3
    WRONG_CURVATURE = 4
    INNER_FAILED = 5
    NO_EVENT = 6
    INFEASIBLE = 7
    UNBOUNDED = 8
    CHATTERING = 9
    INCONSISTENT = 10
    HIGH_INDEX = 11
    SINGULAR = 12


class FdiffError(Exception):
    """The base of every exception of fdiff's own."""


class ConvergenceError(FdiffError):
    """A solve or an integration failed; `status` says how.

    When `checked` raises it for a batch, `lanes` holds the indices of the failed lanes.
    """

    def __init__(self, message: str, status: Status = Status.STALLED) -> None:
        super().__init__(message)
        self.status = Status(status)
        self.lanes: tuple = ()


class NotDifferentiableError(FdiffError):
    """A derivative does not exist, or cannot be taken the way it was asked for."""


class NumericalFallbackWarning(UserWarning):
    """`differentiable` replaced an exact derivative with finite differences."""
