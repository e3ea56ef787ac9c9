"""The papers' examples

What `make demo` prints: each example from the papers on the reference backend in float64, and on
JAX in float32, eager and compiled. Its time is that of the three runs, compilation included.
"""

from experiments.harness import report, timed
from fdiff.testing import cross_check
from fdiff.testing._papers import EXAMPLES


def row(program, args, expected, atol):
    seconds, rows = timed(lambda: cross_check(program, *args, expected=expected, atol=atol))
    assert rows, rows
    results = {f"{r.backend} ({r.device})": r.got for r in rows}
    return {
        "example": program.__name__,
        "right": next(iter(rows)).expected,
        **results,
        "s": seconds,
    }


if __name__ == "__main__":
    report("demo", __doc__, {"Results": [row(*example) for example in EXAMPLES]})
