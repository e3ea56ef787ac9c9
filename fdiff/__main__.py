"""`python -m fdiff`: the papers' examples on both backends, as a check of the installation."""

import sys

from fdiff.reference import untagged
from fdiff.testing import Report, cross_check
from fdiff.testing._papers import EXAMPLES, constant_one


def main() -> int:
    """Print the table, and return the exit status: 1 if any result is off."""
    print("The papers' examples, on the reference backend and on JAX", flush=True)
    rows = [
        row
        for program, args, expected, atol in EXAMPLES
        for row in cross_check(program, *args, expected=expected, atol=atol)
    ]
    report = Report("examples", rows)
    print(report)
    print(f"\nWithout tags, constant_one is {constant_one(untagged, 1.0):g}: the paper's mistake.")
    return 0 if report else 1


if __name__ == "__main__":
    sys.exit(main())
