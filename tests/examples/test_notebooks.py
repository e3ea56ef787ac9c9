"""The notebooks assert their own values, so running them tests them."""

from pathlib import Path

import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbformat import read

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["tour", "debugging"])
def test_notebook(name, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # this process may hold the accelerator
    # With no installed kernels to choose from, "python3" is the running interpreter.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(read(EXAMPLES / f"{name}.ipynb", 4), manager, startup_timeout=600)
    executed = client.execute(cwd=tmp_path, cleanup_kc=True)
    assert all(cell.execution_count for cell in executed.cells if cell.cell_type == "code")
