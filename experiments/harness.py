"""Timing and reporting, shared by the benchmarks."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "experiments" / "results"
PLOTS = ROOT / "docs" / "plots"


def timed(thunk: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds until the result of one call is ready, and that result."""
    start = time.perf_counter()
    result = jax.block_until_ready(thunk())
    return time.perf_counter() - start, result


def race(thunks: dict[str, Callable[[], Any]], seconds: float = 0.5) -> dict[str, float]:
    """The median seconds of a warm call of each. They take turns, so that load hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in thunks}
    for thunk in thunks.values():
        timed(thunk)
    for _ in range(5):
        for name, thunk in thunks.items():
            deadline = time.perf_counter() + seconds / 5
            while time.perf_counter() < deadline:
                samples[name].append(timed(thunk)[0])
    return {name: statistics.median(times) for name, times in samples.items()}


def at_equal_error(curves: dict[str, Any], errors: tuple[float, ...]) -> list[dict[str, Any]]:
    """From rows of (error, seconds), fdiff's first: the time that each takes to reach each error.

    It is interpolated on logarithmic axes between the runs that no other beats in both.
    """

    def seconds_at(curve: Any, target: float) -> float:
        front = [(e, s) for e, s in curve if not any(f < e and t < s for f, t in curve) and e < 1]
        known = np.log(sorted(front)).T if front else ([np.inf], [np.inf])
        return float(np.exp(np.interp(np.log(target), *known, left=np.inf)))

    rows = []
    for target in errors:
        ours, *theirs = times = [1e3 * seconds_at(curve, target) for curve in curves.values()]
        columns = {f"{name} (ms)": time for name, time in zip(curves, times)}
        rows.append({"error": target, **columns, "ratio": ours / min(theirs)})
    return rows


def in_fresh_process(module: str, function: str, *args: Any) -> Any:
    """`module.function(*args)` in a new interpreter, for cold caches or peak memory; JSON only."""
    code = f"import json, {module} as m; print(json.dumps(m.{function}(*{args!r})))"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def markdown(rows: list[dict[str, Any]]) -> str:
    cell = lambda value: f"{float(f'{value:.3g}'):g}" if isinstance(value, float) else str(value)
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(cell, row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def report(name: str, tables: dict[str, list[dict[str, Any]]], plots: tuple[str, ...] = ()) -> None:
    """Print the tables and store them for the page of figures. `plots` name files in `PLOTS`."""
    device = jax.devices()[0]
    hardware = (
        f"{device.device_kind} ({platform.machine()}, {os.cpu_count()} cores), "
        f"Python {platform.python_version()}, JAX {jax.__version__}"
    )
    if "optimization_level=0" in os.environ.get("XLA_FLAGS", ""):
        hardware += ", XLA's optimisation off"
    record = {"hardware": hardware, "tables": tables, "plots": plots}
    (RESULTS / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
    for title, rows in tables.items():
        print(f"\n{title}\n{markdown(rows)}")
