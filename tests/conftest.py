import gc
import multiprocessing.util
import os
import tempfile
from pathlib import Path

import pytest
import torch

from tests import helpers as h
from tests import servers
from tests.targets.kit import WORDS
from torch_unlearn.files.project import ledger_path, make_ledger
from torch_unlearn.ledger.postgres import _sessions

# The bits of a fit depend on the thread count, so child processes get the same one.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
torch.set_num_threads(1)
# Workers pass tensors through sockets in this folder. A test's own makes their paths too long, and a loader hangs.
multiprocessing.util.get_temp_dir()


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Garbage is collected in every fit. That need not go through all that is imported, least of all in a fork."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Each test works in a folder of its own, which also holds its temporary files."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)


@pytest.fixture(scope="session")
def postgres():
    h.needs("postgres", "psycopg")
    with servers.postgres() as server:
        yield server


@pytest.fixture
def new_ledger(postgres):
    """Makes a ledger on the server, and gives its URL with the password."""

    def make():
        make_ledger(ledger_path(url := postgres.new_database()))
        return url

    yield make
    for session in _sessions.of.values():
        session.db and session.db.close()
    _sessions.of.clear()


@pytest.fixture(scope="session")
def new_bucket():
    h.needs("s3fs", "moto")
    with servers.s3():
        yield servers.new_bucket


@pytest.fixture(params=["sqlite", "postgres"])
def any_database(request, monkeypatch):
    """The runs in the folder run/ have their ledger in either kind of database."""
    if request.param == "postgres":
        if request.node.get_closest_marker("sqlite_only"):
            pytest.skip("is about the ledger's file")
        monkeypatch.setitem(h.LEDGERS, "run", request.getfixturevalue("new_ledger")())
        h.write_settings("")


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """The folder of a small BERT with random weights, and its tokenizer."""
    from transformers import BertConfig, BertModel, BertTokenizer

    folder = tmp_path_factory.mktemp("bert")
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    BertTokenizer(vocab=vocabulary, model_max_length=64).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        BertModel(BertConfig(vocab_size=len(vocabulary), max_position_embeddings=64, **sizes)).save_pretrained(folder)
    return str(folder)
