"""Settings shared by the tests, the docstrings' examples and the manual's."""

import gc
import os
import random
import subprocess
import zlib

import jax
import pytest
from hypothesis import settings

from experiments.rounding import MANTISSA_BITS, rounded_products

# The share of the long tests that --one-case runs.
SWEEP_SHARE = 0.1

jax.config.update("jax_enable_x64", True)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
# Tracing makes many small objects, and collecting them at Python's pace slows the run.
gc.set_threshold(100_000)


@pytest.fixture
def float32():
    """Run the test with JAX's default precision."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(params=list(MANTISSA_BITS))
def rounded(request, float32):
    """Run the test in float32, with an accelerator's products. The value is their epsilon."""
    with rounded_products(request.param):
        yield 2.0 ** -MANTISSA_BITS[request.param]


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Thousands of live executables exhaust a process's memory maps."""
    yield
    jax.clear_caches()


def pytest_addoption(parser):
    parser.addoption("--matrix", action="store_true", help="run a cell of each pair of constructs")
    trees = subprocess.getoutput("git rev-parse HEAD:fdiff HEAD:tests")
    content = f"{zlib.crc32(trees.encode()):x}"
    parser.addoption("--slice", default=content, help="the seed of cells and cases; by the commit")
    parser.addoption("--one-case", action="store_true", help="run one seeded case of each test")


def pytest_configure(config):
    # Most of the time is compilation, so these runs take XLA's quickest code generation.
    if config.getoption("one_case") or config.getoption("matrix"):
        flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
        older = " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
        os.environ.setdefault("XLA_FLAGS", flags + older)
    config.addinivalue_line("markers", "every_case: --one-case keeps all of its cases")
    config.addinivalue_line("markers", "sweep: long, so --one-case runs only some of these")


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(f"To repeat these cases: --slice {config.getoption('slice')}")


def pytest_collection_modifyitems(config, items):
    if config.getoption("one_case"):
        cases = {}
        for item in items:
            whole = item.get_closest_marker("every_case")
            cases.setdefault(item.nodeid if whole else item.nodeid.partition("[")[0], []).append(
                item
            )
        seed = config.getoption("slice")
        draws = {test: random.Random(seed + test) for test in cases}
        items[:] = [
            draws[test].choice(group)
            for test, group in cases.items()
            if not group[0].get_closest_marker("sweep") or draws[test].random() < SWEEP_SHARE
        ]
