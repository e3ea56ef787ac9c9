"""Run the benchmarks named on the command line, or all, and rewrite the manual's page of figures.

With `--page`, only rewrite the page from the stored results.
"""

import json
import subprocess
import sys
import tomllib
from collections import Counter

from experiments.harness import RESULTS, ROOT, markdown

HERE = ROOT / "experiments"
BENCHMARKS = tomllib.loads((HERE / "page.toml").read_text())
# How the names of columns begin that compare a library's time with the fastest peer's.
RATIOS = ("over the best peer", "time ratio", "ratio at")

HEADER = """# Figures

A ratio is fdiff's time over another library's in the same run, so less is better. fdiff runs with
its checks on. Where several peers or settings were timed, each at the loosest tolerance that gave
the same accuracy, a table shows the fastest. Ratios vary by about a third between runs.

Unless a section says otherwise, it was measured on {hardware}.

Each section ends with its benchmark's name. `python -m experiments NAME` reruns it. Its docstring
in `experiments/` has the whole method, and `experiments/results/` has all its tables.
"""


def is_ours(row):
    return row.get("library", "fdiff").startswith("fdiff")


def brief(rows, shown):
    """The chosen part of a table, without the peers that another peer beat."""
    is_fastest = lambda row: any(row[name] == 1 for name in row if name.startswith(RATIOS))
    if any(is_fastest(row) and not is_ours(row) for row in rows):
        rows = [row for row in rows if is_ours(row) or is_fastest(row)]
    if "rows" in shown:
        rows = [row for row in rows if next(iter(row.values())) in shown["rows"]]
    return [{name: row[name] for name in shown.get("columns", row)} for row in rows]


def joined(tables):
    """Tables with the same columns as one, with each title beside its first row."""
    if len(tables) == 1:
        return markdown(*tables.values())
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
    spans = (f"{name} = {' to '.join(ends([row[name] for row in ours]))}" for name in columns)
    return f"*{title}*: {'; '.join(spans)}."


def section(name, record, usual):
    shown, tables = BENCHMARKS[name], record["tables"]
    source = HERE / name / "__main__.py" if (HERE / name).is_dir() else HERE / f"{name}.py"
    title = source.read_text().partition("\n")[0].removeprefix('"""')
    columns = list(tables[shown.get("table", next(iter(tables)))][0])
    alike = {t: brief(rows, shown) for t, rows in tables.items() if list(rows[0]) == columns}
    parts = [f"## {title}", shown["method"], joined({t: rows for t, rows in alike.items() if rows})]
    parts += [summary(t, tables[t], names) for t, *names in shown.get("also", [])]
    parts += [f"![{title}](plots/{plot})" for plot in record["plots"]]
    parts.append(f"`{name}`" + f", on {record['hardware']}" * (record["hardware"] != usual))
    return "\n\n".join(parts) + "\n"


def page():
    records = {name: json.loads((RESULTS / f"{name}.json").read_text()) for name in BENCHMARKS}
    [(usual, _)] = Counter(record["hardware"] for record in records.values()).most_common(1)
    sections = (section(name, record, usual) for name, record in records.items())
    return "\n".join([HEADER.format(hardware=usual), *sections])


if __name__ == "__main__":
    if sys.argv[1:] != ["--page"]:
        for name in sys.argv[1:] or BENCHMARKS:
            subprocess.run([sys.executable, "-m", f"experiments.{name}"], cwd=ROOT, check=True)
    (ROOT / "docs" / "figures.md").write_text(page())
