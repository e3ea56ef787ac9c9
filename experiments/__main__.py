"""Run the benchmarks named on the command line, or all, and rewrite the manual's page of figures.

With `--page`, only rewrite the page from the stored results.
"""

import json
import subprocess
import sys

from experiments.harness import RESULTS, ROOT, markdown

BENCHMARKS = """small_solves leader_chain hypergradients batches bratu solver_scaling robustness
    nist planted families planted_constraints hock_schittkowski constrained saddle_particle
    loop_gradient lotka_volterra stiff diffusion ensembles switching quadrature hidden accelerator
    first_answers matrices kinks finite_differences sparse factorisations taylor low_orders
    laplacian rounding_errors nested_programs audit demo"""

# A table of more rows is detail, and stays in the stored results.
LONGEST = 16

HEADER = """# Figures

Each section names the hardware that it was measured on, and says nothing about any other. A ratio
is fdiff's time over a peer's in the same run, so less is better. On a shared machine, times vary
severalfold between runs and ratios by about a third. `make bench` reruns everything on whichever
device is present and rewrites this page; `python -m experiments NAME` reruns one section.
"""


def section(name):
    record = json.loads((RESULTS / f"{name}.json").read_text())
    title, _, method = record["method"].partition("\n")
    parts = [f"## {title.lstrip('# ').rstrip('.')}", method.strip()]
    parts.append(f"`python -m experiments {name}` on {record['hardware']}.")
    tables = record["tables"].items()
    parts += [f"**{title}**\n\n{markdown(rows)}" for title, rows in tables if len(rows) <= LONGEST]
    if long := [f"*{title}*" for title, rows in tables if len(rows) > LONGEST]:
        parts.append(f"`experiments/results/{name}.json` also has: {'; '.join(long)}.")
    parts += [f"![{title}](plots/{plot})" for plot in record["plots"]]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    if sys.argv[1:] != ["--page"]:
        for name in sys.argv[1:] or BENCHMARKS.split():
            subprocess.run([sys.executable, "-m", f"experiments.{name}"], cwd=ROOT, check=True)
    page = "\n".join([HEADER, *map(section, BENCHMARKS.split())])
    (ROOT / "docs" / "figures.md").write_text(page)
