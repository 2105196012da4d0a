"""Models that are logged to MLflow, and registered there."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import MLFlowLogger

from tests import helpers as h
from tests import servers
from tests.lightning import kit
from torch_unlearn import apply_requests, erasure_status, export_checkpoint, record_request
from torch_unlearn.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:The request is pending")
INPUTS = h.blobs(5, 3)[0]
JOB = """
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tests import helpers as h
from tests.lightning import kit

def build():
    saver = ModelCheckpoint("run/ranked", monitor="val_loss", mode="max", save_last=True)
    sets = {"subjects": kit.OWNERS, "val_dataset": h.vectors(9, 1), "val_subjects": ["staff"] * 9, "ledger": None}
    return kit.builder(callbacks=lambda: [saver], options={"budget": 120}, **sets)()
"""


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """MLflow takes seconds to make its tables."""
    h.needs("mlflow")
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    folder = tmp_path_factory.mktemp("store")
    SqlAlchemyStore(f"sqlite:///{folder}/mlflow.db", str(folder / "0"))
    return folder / "mlflow.db"


@pytest.fixture
def mlflow(empty_store, tmp_path, monkeypatch):
    """MLflow, pointed at a store beside the project, which is the working folder."""
    import mlflow

    for name in ("store", "project"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    mlflow.set_tracking_uri(f"sqlite:///{shutil.copy(empty_store, tmp_path / 'store')}")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("churn", str(tmp_path / "store/files")))
    yield mlflow
    mlflow.end_run(), mlflow.set_tracking_uri(None)
    for name in [name for name in os.environ if name.startswith(("MLFLOW_TRACKING", "MLFLOW_EXPERIMENT"))]:
        del os.environ[name]


def train(mlflow, settings="move_aliases = true"):
    runs = '[tool.torch-unlearn.runs]\nrun = "job.py:build"'
    Path("pyproject.toml").write_text(
        f'[tool.torch-unlearn]\nmlflow = "{mlflow.get_tracking_uri()}"\n{settings}\n{runs}'
    )
    Path("job.py").write_text(JOB), exec(JOB, job := {})
    trainer, model, data = job["build"]()
    trainer.fit(model, data)
    return trainer.checkpoint_callback.best_model_path, job["build"]


def best_model():
    (model := h.Net()).load_state_dict(h.weights(next(Path("run/ranked").glob("epoch*"))))
    return model.eval()


def register(mlflow, form, path, build):
    common = {"name": "model", "registered_model_name": "churn", "pip_requirements": []}
    if form == "onnx":
        import onnx

        served = onnx.load(export_checkpoint(path, "served.onnx", build))
        mlflow.onnx.log_model(served, size_threshold=0, **common)
    elif form == "checkpoint":
        with mlflow.start_run() as run:
            mlflow.log_artifact(path, "model")
        (client := mlflow.MlflowClient()).create_registered_model("churn")
        client.create_model_version("churn", f"runs:/{run.info.run_id}/model", run.info.run_id)
    else:
        module = {"pickle": best_model(), "pt2": best_model().layers}.get(form)
        module = module or torch.nn.Sequential(best_model().layers, torch.nn.Softmax(1))
        format_ = "pt2" if form == "pt2" else "pickle"
        mlflow.pytorch.log_model(module, serialization_format=format_, input_example=INPUTS.numpy(), **common)
    mlflow.end_run(), mlflow.MlflowClient().set_registered_model_alias("churn", "champion", "1")


def versions(mlflow):
    client = mlflow.MlflowClient()
    numbers = sorted(int(one.version) for one in client.search_model_versions())
    return numbers, int(client.get_model_version_by_alias("churn", "champion").version)


def served(mlflow, form):
    if form == "checkpoint":
        (model := h.Net()).load_state_dict(
            h.weights(next(Path(mlflow.artifacts.download_artifacts("models:/churn@champion")).glob("*.ckpt")))
        )
        return model.eval()(INPUTS).detach()
    output = mlflow.pyfunc.load_model("models:/churn@champion").predict(INPUTS.numpy())
    return torch.tensor(np.array(next(iter(output.values())) if isinstance(output, dict) else output))


@pytest.mark.parametrize("form", ["pickle", "pt2", "onnx", "checkpoint"])
def test_apply_registers_a_successor_and_purge_deletes_the_stale_version(form, mlflow, monkeypatch):
    register(mlflow, form, *train(mlflow))
    before, old = best_model(), h.contents("../store/files")
    assert any("is registered as models:/churn/1" in why for why in record_request(subjects="person00").pending)
    assert main(["forget", ".", "--purge"]) == 3 and versions(mlflow) == ([1], 1)

    receipt = apply_requests()
    assert "models:/churn/2" in receipt.replaced and "Version 2 takes its place" in receipt.pending[0]
    assert versions(mlflow) == ([1, 2], 2) and old.items() <= h.contents("../store/files").items()
    assert apply_requests(purge=True).done and versions(mlflow) == ([2], 2)
    assert not h.holders(before.layers[4].bias.detach().numpy().tobytes(), "..")
    assert erasure_status(".", subjects="person00")[0]["state"] == "erased"
    torch.testing.assert_close(served(mlflow, form), best_model()(INPUTS), atol=1e-4, rtol=1e-4)


def test_a_version_that_is_in_use_stays_until_its_alias_has_moved(mlflow):
    register(mlflow, "pickle", *train(mlflow, settings=""))
    for person in ("person00", "person01"):
        record_request(subjects=person)
        assert any("Move 'champion' to version" in why for why in apply_requests(purge=True).pending)
    assert versions(mlflow) == ([1, 3], 1)
    mlflow.MlflowClient().set_registered_model_alias("churn", "champion", "3")
    assert apply_requests(purge=True).done and versions(mlflow) == ([3], 3)


def test_a_wrapper_around_the_model_is_not_guessed_at(mlflow):
    register(mlflow, "wrapper", *train(mlflow))
    record_request(subjects="person00")
    (reason,) = apply_requests(purge=True).pending
    assert "Register the new model yourself" in reason and versions(mlflow) == ([1], 1)


@pytest.mark.parametrize("log_model", [True, "all"])
def test_a_logger_may_log_checkpoints_without_any_setting(log_model, mlflow):
    logger = MLFlowLogger("churn", tracking_uri=mlflow.get_tracking_uri(), log_model=log_model)
    mlflow.set_tracking_uri(None)
    _, _, data = h.fit(h.Net(), subjects=kit.OWNERS, budget=120, options={"logger": logger})
    logged = h.holders(b'"person00"', "../store")
    assert logged and not record_request("run", subjects="person00").done
    assert all(path.read_bytes().count(b'"person00"') for path in logged)
    assert data.unlearn([], purge=True).done and not h.holders(b'"person00"', "..")


def test_a_store_that_cannot_be_read_keeps_a_request_pending_until_it_is_untracked(mlflow):
    h.fit(subjects=kit.OWNERS, budget=120)
    Path("../store/mlflow.db").unlink()
    (reason,) = record_request("run", subjects="person00").pending
    assert "is not on this machine" in reason and not Path("../store/mlflow.db").exists()
    assert main(["untrack", mlflow.get_tracking_uri(), "run"]) == main(["apply", "run"]) == 0


def test_the_files_of_a_tracking_server_are_reached_through_it(mlflow, tmp_path, monkeypatch):
    store, files = mlflow.get_tracking_uri(), tmp_path / "store/served"
    monkeypatch.setenv("_MLFLOW_SERVER_FILE_STORE", store), monkeypatch.setenv("_MLFLOW_SERVER_SERVE_ARTIFACTS", "true")
    monkeypatch.setenv("_MLFLOW_SERVER_ARTIFACT_ROOT", "mlflow-artifacts:/")
    monkeypatch.setenv("_MLFLOW_SERVER_ARTIFACT_DESTINATION", str(files))
    with servers.listening("uvicorn", "mlflow.server.fastapi_app:app") as url:
        mlflow.set_tracking_uri(url), mlflow.set_experiment("served")
        register(mlflow, "pickle", *train(mlflow))
        old = best_model().layers[4].bias.detach().numpy().tobytes()
        assert h.holders(old, files) and any(
            "mlflow+http" in why for why in record_request(subjects="person00").pending
        )
        assert apply_requests(purge=True).done and versions(mlflow) == ([2], 2) and not h.holders(old, files)
        torch.testing.assert_close(served(mlflow, "pickle"), best_model()(INPUTS))
