"""Planted solutions: is "converged" true?

Each case is solved and differentiated under `jit`, at the default tolerances, and compared with the
answer that NumPy finds in float64 for the same rounded data. The cases have 1 to 5,000 unknowns,
curved valleys, random rotations, condition numbers up to `1 / eps`, and units from 1e-12 to 1e12
for unknowns, for a root's rows and for all of `f`. A tenth have no solution. `tf32` is float32 with
products rounded as a GPU rounds them. From 500 unknowns on, second-order methods get 200 steps, as
"newton-sparse" always does; at 5,000 they get 20, and all these share a time limit.
`experiments/planted/cases.py` says which problems each method is given.

A *false success* is a converged answer with a component off by more than
`eps**0.4 * (abs(x) + 0.1 * unit)`, a finite derivative off by more than `eps**0.3` of its largest
component, or convergence where there is no solution. A *false alarm* is a failure or a NaN
derivative on a *well-conditioned* case: one whose condition number in the planted units, times
`eps`, is under 1e-3. It is *forced* if one rounding of the equations moves the solution by more
than a success allows. The solvers were developed on other seeds of these problems, mostly those
of the eight development families.
"""

import argparse
import multiprocessing
import sys
import time

from experiments.harness import report
from experiments.planted.cases import LARGE
from experiments.planted.judging import tally
from experiments.planted.programs import ARITHMETICS, METHODS, MODES, PAIRS, SETS, SIZES, plan
from experiments.planted.running import run

DEFAULTS = [(solver, "None") for solver in METHODS]
OTHERS = [
    ("root", "newton-krylov"),
    ("root", "newton-sparse"),
    ("fixed_point", "anderson"),
    ("argmin", "newton-sparse"),
    ("argmin", "lbfgs"),
]
# (solvers and methods, sizes, cases for each program)
TIERS = [
    (DEFAULTS * 2 + OTHERS, (500, 501, 1000, 1001, 5000), 3),
    (DEFAULTS + DEFAULTS[1:2], (100, 101), 15),
    (PAIRS + DEFAULTS * 2, (1, 2, 3, 6, 12, 30), 91),
]
# A matrix-free solve that fails can take tens of minutes, so the large programs share a limit.
LARGE_SECONDS = 210
# Development uses lower seeds.
FIRST_SEED = 60_000


def tables(outcomes):
    def by(column, key):
        groups = {}
        for outcome in outcomes:
            groups.setdefault(key(outcome.program), []).append(outcome)
        return [{column: name, **tally(groups[name])} for name in sorted(groups)]

    return {
        "": [
            *by("arithmetic", lambda p: f"{'dense' if p.is_dense else 'other'}, {p.arithmetic}"),
            {"arithmetic": "all", **tally(outcomes)},
        ],
        ", by solver and method": by("solver, method", lambda p: f"{p.solver}, {p.method}"),
    }


def experiment():
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        jobs = {
            (name, program): pool.apply_async(
                run, (program, range(FIRST_SEED + tier * 1000, FIRST_SEED + tier * 1000 + cases))
            )
            for tier, (pairs, sizes, cases) in reversed(list(enumerate(TIERS)))
            for name, families in SETS.items()
            for program in sorted(set(plan(families, pairs, sizes)), key=lambda p: (p.size, p))
        }
        for (_, program), job in jobs.items():
            if program.size < LARGE:
                job.wait()
        deadline = time.monotonic() + LARGE_SECONDS
        for job in jobs.values():
            job.wait(max(deadline - time.monotonic(), 0))
        done = {key: job.get() for key, job in jobs.items() if job.ready()}
    results = {
        f"{name.capitalize()} families{title}": rows
        for name in SETS
        for title, rows in tables([o for key in done if key[0] == name for o in done[key]]).items()
    }
    if late := [
        {"family, solver, method, unknowns": ", ".join(map(str, key[1][:4]))}
        for key in jobs
        if key not in done
    ]:
        results["Large programs that the time limit cut off"] = late
    report("planted", results)
    print(*(o for outcomes in done.values() for o in outcomes if o.false_success), sep="\n")


def options():
    parser = argparse.ArgumentParser(
        prog="python -m experiments.planted",
        description="With no option, run the whole experiment and store its results. With any, run "
        "a program for each chosen solver and method, list the bad cases and store nothing.",
    )
    add = parser.add_argument
    add("--set", choices=SETS, default="development")
    add("--family", nargs="+", help="default: all of the set")
    add("--solver", nargs="+", choices=METHODS, default=METHODS)
    methods = sorted({method for _, method in PAIRS})
    add("--method", nargs="+", choices=methods, default=methods)
    add("--arithmetic", nargs="+", choices=ARITHMETICS, default=ARITHMETICS)
    add("--mode", nargs="+", choices=MODES, default=MODES)
    add("--sizes", nargs=2, type=int, default=(1, 30), metavar=("LEAST", "MOST"))
    add("--cases", type=int, default=40, help="for each program")
    add("--programs", type=int, default=1, help="for each solver and method")
    add("--seed", type=int, default=0, help="another deal of families, sizes and so on")
    return parser.parse_args()


def explore(chosen):
    pairs = [pair for pair in PAIRS if pair[0] in chosen.solver and pair[1] in chosen.method]
    sizes = [n for n in SIZES if chosen.sizes[0] <= n <= chosen.sizes[1]] or chosen.sizes
    families, everything = chosen.family or SETS[chosen.set], []
    choices = (pairs * chosen.programs, sizes, chosen.arithmetic, chosen.mode, chosen.seed)
    summary = lambda outcomes: ", ".join(f"{k} {count}" for k, count in tally(outcomes).items())
    for program in dict.fromkeys(plan(families, *choices)):
        began = time.perf_counter()
        outcomes = run(program, range(chosen.cases))
        bad = [f"  {o}" for o in outcomes if o.false_success or o.false_alarm]
        line = f"{program}: {summary(outcomes)} ({time.perf_counter() - began:.0f} s)"
        print(line, *bad, sep="\n", flush=True)
        everything += outcomes
    print(f"all: {summary(everything)}")


if __name__ == "__main__":
    explore(options()) if sys.argv[1:] else experiment()
