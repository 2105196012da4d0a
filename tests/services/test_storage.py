"""Checkpoints, exports and searches, on a disk and in a bucket, under either kind of ledger."""

import io
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from safetensors.torch import save

from tests import helpers as h
from tests.lightning import kit
from tests.services.test_postgres import CONFIG
from torch_unlearn import (
    LinearProbe,
    PendingError,
    UnlearningError,
    apply_requests,
    erasure_status,
    export_checkpoint,
    export_status,
    record_request,
    unlearn_checkpoint,
    verify_checkpoint,
)
from torch_unlearn.checkpoint.status import status
from torch_unlearn.cli.main import main
from torch_unlearn.places import Remote, as_path

pytestmark = pytest.mark.filterwarnings("ignore:The request is pending")
NO_OTHERS = {"enable_checkpointing": False}


@pytest.fixture(params=["disk", "s3", "memory"])
def folder(request, tmp_path):
    if request.param == "s3":
        return f"{request.getfixturevalue('new_bucket')()}/models"
    return str(tmp_path / "models") if request.param == "disk" else f"memory://{tmp_path.name}/models"


def fit(folder, model=None):
    return h.saved(model, f"{folder}/model.ckpt", subjects=kit.OWNERS, budget=120, options=NO_OTHERS)[1:]


def test_a_request_reaches_a_checkpoint_its_copy_and_its_export(folder, any_database):
    fit(folder)
    h.put(f"{folder}/copy [1].bin", as_path(f"{folder}/model.ckpt").read_bytes())
    export = export_checkpoint(f"{folder}/model.ckpt", f"{folder}/served/model.safetensors")
    h.put("deployed.safetensors", export.read_bytes())
    receipt = record_request("run", subjects="person00")
    assert receipt.done and receipt.replaced == sorted(map(str, h.files_below(folder))) and len(receipt.replaced) == 3
    assert not any(b'"person00"' in path.read_bytes() for path in h.files_below(folder))
    ledger = h.LEDGERS.get("run", "run")
    assert [export_status(path, ledger=ledger)["state"] for path in (export, "deployed.safetensors")] == [
        "current",
        "stale",
    ]
    assert verify_checkpoint(f"{folder}/model.ckpt") and main(["status", folder]) == 0
    assert len(LinearProbe.load_from_checkpoint(f"{folder}/model.ckpt").head.queried_ids) == 116


def test_a_retraining_takes_the_place_of_every_ranked_file(folder, any_database):
    def callbacks():
        def go_back(trainer, model):
            best = trainer.strategy.checkpoint_io.load_checkpoint(trainer.checkpoint_callback.best_model_path)
            model.load_state_dict(best["state_dict"])

        saver = ModelCheckpoint(folder, monitor="val_loss", save_top_k=2, save_last=True)
        return [saver, LambdaCallback(on_train_end=go_back)]

    options = {"val_dataset": h.vectors(9, 1), "options": {"max_epochs": 3}, "ledger": h.LEDGERS.get("run", "run")}
    trainer, model, data = (build := kit.builder(callbacks=callbacks, **options))()
    trainer.fit(model, data)
    assert unlearn_checkpoint(f"{folder}/last.ckpt", data.queried_ids[:2], build).done
    before = {path: path.read_bytes() for path in h.files_below(folder)}
    assert len(before) == 3 and all(len(h.core_in(path)) == 22 for path in before)
    assert verify_checkpoint(f"{folder}/last.ckpt", build)
    assert {path: path.read_bytes() for path in h.files_below(folder)} == before


def test_a_fit_resumes_from_there_unless_the_file_is_stale(folder):
    def build(epochs):
        return kit.builder(
            callbacks=lambda: [ModelCheckpoint(folder, save_last=True)], options={"max_epochs": epochs}
        )()

    for epochs, path in ((1, None), (2, f"{folder}/last.ckpt")):
        trainer, model, data = build(epochs)
        trainer.fit(model, data, ckpt_path=path)
    assert trainer.global_step == 6 and not record_request("run", ids=data.queried_ids[:1]).done
    with pytest.raises(UnlearningError, match="still holds 1 erased"):
        trainer, model, data = build(3)
        trainer.fit(model, data, ckpt_path=path)


@pytest.mark.parametrize("form", ["torch", "safetensors"])
def test_another_programs_file_is_named_until_it_is_purged(form, folder, any_database):
    model, data = fit(folder, h.Net())
    torch.save(model.state_dict(), content := io.BytesIO())
    h.put(path := f"{folder}/theirs", content.getvalue() if form == "torch" else save(model.layers.state_dict()))
    (reason,) = data.unlearn(subjects="person00").pending
    assert path in reason and erasure_status("run", subjects="person00")[0]["held_by"] == [path]
    assert data.unlearn([], purge=True).deleted == [path] and not as_path(path).exists()


def test_what_a_killed_write_or_retraining_has_left_goes(folder):
    _, data = fit(folder)
    content, staging = as_path(f"{folder}/model.ckpt").read_bytes(), f".unlearn-staging-{data.run.record.run[:8]}"
    h.put(f"{folder}/.model.ckpt.partial", content[:-99]), h.put(f"{folder}/{staging}/last.ckpt", content)
    assert data.unlearn(subjects="person00").done and [path.name for path in h.files_below(folder)] == ["model.ckpt"]


def test_a_config_that_was_saved_there_retrains_its_run(folder):
    h.photos("photos"), Path("config.yaml").write_text(CONFIG.replace("LinearProbe", "ImageClassifier"))
    Path("pyproject.toml").write_text(f'[tool.torch-unlearn.runs]\n"{folder}" = "{folder}/config.yaml"')
    assert main(["fit", "--config=config.yaml", f"--trainer.default_root_dir={folder}", "--trainer.logger=false"]) == 0
    assert not record_request(ids=["cat/0.png"]).done and apply_requests().done


def test_a_run_whose_root_is_remote_is_searched_whole(folder):
    Path("pyproject.toml").touch()
    trainer = h.trainer(folder, budget=120)
    trainer.fit(LinearProbe(), h.UnlearningDataModule(h.vectors(), subjects=kit.OWNERS))
    h.put(f"{folder}/far/below/copy", as_path(trainer.checkpoint_callback.best_model_path).read_bytes())
    assert len(record_request(subjects="person00").replaced) == 2 and Path("unlearning.sqlite").exists()


@pytest.mark.parametrize("step", ["_upload_chunk", "_cp_file"])
def test_a_failed_upload_leaves_the_old_object_and_a_pending_request(step, new_bucket, monkeypatch):
    import s3fs

    def fail(*_, **__):
        raise ConnectionError("the line is down")

    fit(bucket := new_bucket())
    before = {path: path.read_bytes() for path in h.files_below(bucket)}
    with monkeypatch.context() as patch, pytest.raises(PendingError, match="the line is down"):
        patch.setattr(*(s3fs.S3File, step) if step == "_upload_chunk" else (s3fs.S3FileSystem(), "cp_file"), fail)
        record_request("run", subjects="person00")
    assert {path: path.read_bytes() for path in h.files_below(bucket)} == before and main(["status", "run"]) == 3
    assert apply_requests("run").done


@pytest.mark.parametrize("fault", ["denied", "no bucket"])
def test_a_bucket_that_cannot_be_read_keeps_a_request_pending(fault, new_bucket, monkeypatch):
    def deny(*_, **__):
        raise PermissionError("Access Denied")

    fit(bucket := new_bucket())
    content = as_path(f"{bucket}/model.ckpt").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(fsspec, "url_to_fs", deny) if fault == "denied" else fsspec.filesystem("s3").rm(bucket, True)
        assert "cannot be reached" in record_request("run", subjects="person00").pending[0]
        assert not apply_requests("run", purge=True).done
        record_request("run", subjects="stranger", reference="T-1")
        assert main(["status", "run", "--reference", "T-1"]) == 3
    fsspec.filesystem("s3").makedirs(bucket, exist_ok=True), h.put(f"{bucket}/model.ckpt", content)
    assert apply_requests("run").replaced == [f"{bucket}/model.ckpt"]


@pytest.mark.parametrize(("model", "at_once"), [(LinearProbe, False), (h.Net, True), (LinearProbe, True)])
def test_an_old_version_in_a_bucket_holds_the_person_until_it_is_purged(model, at_once, new_bucket):
    bucket = new_bucket(keeps_versions=True)
    saver = ModelCheckpoint(f"{bucket}/run", save_last=True)
    _, _, data = h.fit(model(), subjects=kit.OWNERS, budget=120, callbacks=[saver])

    def holding(text=b'"person00"'):
        system, name = fsspec.filesystem("s3"), bucket.removeprefix("s3://")
        versions = system.call_s3("list_object_versions", Bucket=name)["Versions"]
        reader = fsspec.filesystem("s3", version_aware=True)
        paths = [f"{name}/{one['Key']}?versionId={one['VersionId']}" for one in versions]
        return [path for path in paths if text in reader.cat_file(path)]

    receipt = data.unlearn(subjects="person00", purge=at_once)
    if not at_once:
        assert len(receipt.pending) == len(holding()) > 1 and all("old version" in why for why in receipt.pending)
        assert erasure_status("run", subjects="person00")[0]["state"] == "pending" and not apply_requests("run").done
        receipt = apply_requests("run", purge=True)
    assert (
        not [path for path in holding(b"") if "/." in path] and f"{bucket}/run" in status("run")[0]["search"]["folders"]
    )
    assert receipt.done and not holding() and len(h.core_in(as_path(f"{bucket}/run/last.ckpt"))) == 116


def test_a_status_reads_headers_by_range(new_bucket, monkeypatch):
    (model := h.Net()).register_buffer("bulk", torch.zeros(5_000_000))
    fit(bucket := new_bucket(), model)
    fsspec.filesystem("s3").copy(f"{bucket}/model.ckpt", f"{bucket}/copy.ckpt")
    answers, call = [], Remote.call
    monkeypatch.setattr(Remote, "call", lambda *args, **options: answers.append(call(*args, **options)) or answers[-1])
    assert len(status("run")[0]["files"]) == 2
    assert 0 < sum(len(answer) for answer in answers if isinstance(answer, bytes)) < 0.01 * 2 * 20e6


@pytest.mark.parametrize(
    ("url", "cause"), [("ftp://ann:secret@host/x.ckpt", "with a password"), ("simplecache::s3://b/x.ckpt", "chain")]
)
def test_a_url_that_cannot_be_kept_is_refused_without_being_shown(url, cause):
    with pytest.raises(UnlearningError, match=cause) as refusal:
        verify_checkpoint(url)
    assert "secret" not in str(refusal.value)
    with pytest.raises(UnlearningError, match="A ledger cannot lie at"):
        h.fit(ledger="memory://bucket/unlearning.sqlite")
