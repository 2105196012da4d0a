import multiprocessing.util
import os
import tempfile
from pathlib import Path

import pytest
import torch

# The bits of a fit depend on the thread count, so child processes get the same one.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
torch.set_num_threads(1)
# Workers pass tensors through sockets in this folder. A test's own makes their paths too long, and a loader hangs.
multiprocessing.util.get_temp_dir()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Each test works in a folder of its own, which also holds its temporary files."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
