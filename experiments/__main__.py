"""Run the benchmarks named on the command line, or all, and rewrite the manual's page of figures.

With `--page`, only rewrite the page from the stored results.
"""

import json
import subprocess
import sys
from typing import NamedTuple

from experiments.harness import RESULTS, ROOT, markdown


class Section(NamedTuple):
    """What the page shows of a benchmark. The rest stays in its stored results."""

    # The table's title, by default the first. Others with the same columns are joined to it.
    table: str | None = None
    # How many of the method's paragraphs it takes to read the table; `None` is all.
    paragraphs: int | None = 1
    # (title, column, ...) for tables that are left out, and whose ranges a reader should still see.
    ranges: tuple[tuple[str, ...], ...] = ()


BENCHMARKS = {
    "small_solves": Section(),
    "leader_chain": Section(
        ranges=(
            (
                "A scalar root and its gradient in 10,000 lanes, milliseconds",
                "fdiff / optimistix",
                "fdiff / custom_root",
            ),
        )
    ),
    "hypergradients": Section(paragraphs=2),
    "batches": Section(),
    "bratu": Section(),
    "solver_scaling": Section(ranges=(("Size", "unknowns", "call, s", "peak memory, MB"),)),
    "robustness": Section(),
    "nist": Section(),
    "planted": Section(paragraphs=2),
    "families": Section(ranges=(("With none", "float32 wrong", "float64 wrong"),)),
    "planted_constraints": Section(paragraphs=2),
    "hock_schittkowski": Section(
        paragraphs=2, ranges=(("Sensitivities", "converged", "agree to 1e-4", "differ"),)
    ),
    "constrained": Section(
        "Quadratic programs", 2, (("Control", "N", "first answer, s", "over IPOPT"),)
    ),
    "saddle_particle": Section(paragraphs=None),
    "loop_gradient": Section(),
    "lotka_volterra": Section(
        paragraphs=2,
        ranges=(("Hessian at equal error", "ratio"), ("Hessian, first answer", "seconds", "ratio")),
    ),
    "stiff": Section(paragraphs=2, ranges=(("Gradients of DAEs at equal error", "ratio"),)),
    "diffusion": Section(
        "2,000 states, at equal error",
        ranges=(
            ("Two dimensions", "cells", "first value and gradient (s)"),
            ("By size", "states", "with gradient (s)", "its compilation (s)"),
        ),
    ),
    "ensembles": Section(paragraphs=2),
    "switching": Section(
        paragraphs=None, ranges=(("Second derivatives, first answer", "seconds", "ratio"),)
    ),
    "quadrature": Section(ranges=(("The ratio", "least", "median", "most"),)),
    "hidden": Section(paragraphs=2),
    "accelerator": Section(),
    "first_answers": Section(paragraphs=None),
    "matrices": Section(ranges=(("Checked", "ratio"),)),
    "kinks": Section(),
    "finite_differences": Section(),
    "sparse": Section(
        paragraphs=2,
        ranges=(
            ("The compiled Jacobian", "fdiff (µs)", "asdex (µs)"),
            ("Bratu, 40,000 unknowns", "gradient (s)", "gradient by SciPy (s)"),
        ),
    ),
    "factorisations": Section(
        ranges=(("Dense, with the gradient", "size", "a call / JAX", "first answer / JAX"),)
    ),
    "taylor": Section(ranges=(("A call at order 20", "ratio"),)),
    "low_orders": Section(),
    "laplacian": Section(),
    "rounding_errors": Section(ranges=(("Cost", "value", "gradient"),)),
    "nested_programs": Section(),
    "audit": Section(),
    "demo": Section(),
}

# Columns that matter only to someone who repeats a benchmark, or that follow from the others.
DETAIL = ("tolerance", "rtol", "memory ratio", "without a solution")
# How the names of columns begin that compare a library's time with the fastest peer's.
RATIOS = ("over the best peer", "time ratio", "ratio at")

HEADER = """# Figures

Each section has one table, and names the command and the hardware that produced it. A ratio is
fdiff's time over another library's in the same run, so less is better. Where several libraries or
settings were timed, the table shows the fastest beside fdiff. On a shared machine, times vary
severalfold between runs, and ratios by about a third.

`experiments/results/NAME.json` has each benchmark's whole method and all its tables. `make bench`
reruns every benchmark on whichever device is present, and rewrites this page.
"""


def is_ours(row):
    return row.get("library", "fdiff").startswith("fdiff")


def brief(rows):
    """A table without its details, and without the peers that another peer beat."""
    is_fastest = lambda row: any(row[name] == 1 for name in row if name.startswith(RATIOS))
    if any(is_fastest(row) and not is_ours(row) for row in rows):
        rows = [row for row in rows if is_ours(row) or is_fastest(row)]
    return [{name: row[name] for name in row if name not in DETAIL} for row in rows]


def joined(tables):
    """Tables with the same columns as one, with each title beside its first row."""
    if len(tables) == 1:
        [(title, rows)] = tables.items()
        return f"**{title}**\n\n{markdown(rows)}"
    return markdown(
        [
            {"part": "" if i else f"**{title}**", **row}
            for title, rows in tables.items()
            for i, row in enumerate(rows)
        ]
    )


def summary(title, rows, columns):
    """The least and the greatest of each column, over fdiff's own rows."""
    ours = list(filter(is_ours, rows))
    show = lambda value: f"{float(f'{value:.3g}'):g}" if isinstance(value, float) else str(value)
    ends = lambda values: dict.fromkeys(map(show, (min(values), max(values))))
    spans = (f"{name}: {' to '.join(ends([row[name] for row in ours]))}" for name in columns)
    return f"- *{title}* ({'; '.join(spans)})"


def section(name, shown):
    record = json.loads((RESULTS / f"{name}.json").read_text())
    title, *method = record["method"].strip().split("\n\n")
    tables = record["tables"]
    columns = list(tables[shown.table or next(iter(tables))][0])
    parts = [f"## {title.lstrip('# ').rstrip('.')}", *method[: shown.paragraphs]]
    parts.append(joined({t: brief(rows) for t, rows in tables.items() if list(rows[0]) == columns}))
    if shown.ranges:
        lines = (summary(t, tables[t], names) for t, *names in shown.ranges)
        parts += ["From its other tables:", "\n".join(lines)]
    parts += [f"![{title}](plots/{plot})" for plot in record["plots"]]
    parts.append(f"`python -m experiments {name}` on {record['hardware']}.")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    if sys.argv[1:] != ["--page"]:
        for name in sys.argv[1:] or BENCHMARKS:
            subprocess.run([sys.executable, "-m", f"experiments.{name}"], cwd=ROOT, check=True)
    page = "\n".join([HEADER, *map(section, BENCHMARKS, BENCHMARKS.values())])
    (ROOT / "docs" / "figures.md").write_text(page)
