"""Whether rounding explains a difference that a check has found."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fdiff.numerical._rounding import examiner
from fdiff.testing._report import describe

# What a result is compared with has rounding errors of its own.
_BOTH_SIDES = 2


def explainer(f: Callable) -> Callable[..., tuple[str, str]]:
    """`(gaps, *args) ->` an outcome and a remark, for `f(*args)` that is off by the `gaps`."""
    examine = examiner("the estimate of rounding", f)

    def explain(gaps: Any, *args: Any) -> tuple[str, str]:
        if not np.isfinite(gaps).all():
            return "wrong", ""
        try:
            errors, lines = examine(*args)
        except Exception as error:  # The row has failed either way.
            return "wrong", f"; rounding was not estimated ({describe(error)})"
        beyond = np.ravel(gaps) > _BOTH_SIDES * errors
        if beyond.any():
            return "wrong", "; rounding does not explain it"
        if not (lines and np.isfinite(errors).all()):
            return "wrong", "; rounding was not estimated (its effect is not finite)"
        file, line, share = lines[0]
        return "rounding", f"; rounding explains it, {share:.0%} from {file}:{line}"

    return explain
