"""Solves across devices and across processes."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "tests.solve.devices"]
ROOT = Path(__file__).parents[2]


@pytest.mark.sweep
def test_sharded_arrays_and_shard_map():
    assert subprocess.run(COMMAND, cwd=ROOT, timeout=600).returncode == 0


@pytest.mark.sweep
def test_two_processes_on_loopback():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [subprocess.Popen([*COMMAND, address, rank], cwd=ROOT) for rank in "01"]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
