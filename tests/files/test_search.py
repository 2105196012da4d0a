"""Every file of a project is looked at, and another program's is named and never changed."""

import errno
import hashlib
import os
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import onnx
import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import save_file

from tests import helpers as h
from torch_unlearn import ImageFolder, erasure_status, export_checkpoint, record_request, unlearn_checkpoint
from torch_unlearn.checkpoint.status import status
from torch_unlearn.cli.main import main

CKPT = "run/model.ckpt"
OWNERS = [f"person{index // 6}" for index in range(120)]
pytestmark = [pytest.mark.filterwarnings("ignore:The request is pending"), pytest.mark.usefixtures("any_database")]


def fit(model=None):
    """The model and the DataModule of a run on all examples, whose one file is CKPT."""
    return h.saved(model, budget=120, subjects=OWNERS, options={"enable_checkpointing": False})[1:]


def copy_to(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(CKPT, name))


@pytest.mark.parametrize("name", ["best.pth.tar", "notes.txt", ".hidden/a", "lib/site-packages/b.jpg", "linked/c"])
def test_a_copy_is_found_under_any_name_and_in_any_folder(name):
    _, data = fit()
    Path("disk").mkdir()
    Path("run/linked").symlink_to("../disk")
    Path("disk/back").symlink_to("../run")
    Path("run/pyvenv.cfg").touch()
    copy = copy_to(f"run/{name}")
    assert str(copy.resolve()) in data.unlearn(subjects="person0").replaced and not h.holders(b'"person0"')


@pytest.mark.sqlite_only
def test_a_request_that_touches_no_core_opens_no_file(monkeypatch):
    fit()
    monkeypatch.setattr(os, "scandir", None)
    Path(CKPT).write_bytes(b"PK\x03\x04 archive/data.pkl")
    assert record_request("run", subjects="stranger").done


def test_a_request_looks_for_the_files_of_an_earlier_generation():
    _, data = h.saved(subjects=OWNERS)[1:]
    backup, before = Path(CKPT).read_bytes(), set(data.queried_subjects)
    rest = [index for index in range(120) if OWNERS[index] != min(before)]
    data.reselect([h.vectors()[index] for index in rest], subjects=[OWNERS[index] for index in rest], drop_missing=True)
    Path("run/old.ckpt").write_bytes(backup)
    assert record_request("run", subjects=min(before)).replaced == [str(Path("run/old.ckpt").resolve())]


def as_onnx(model, path, **options):
    tensors = [onnx.numpy_helper.from_array(value.numpy(), name) for name, value in model.state_dict().items()]
    onnx.save_model(onnx.helper.make_model(onnx.helper.make_graph([], "net", [], [], tensors)), path, **options)


def as_archive(model, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(CKPT)


def without_checksums(model, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(model.state_dict(), path)
    finally:
        torch.serialization.set_crc32_options(True)


SAVERS = {
    "state": lambda model, path: torch.save(model.state_dict(), path),
    "module": lambda model, path: torch.save(model.layers, path),
    "half": lambda model, path: save_file({"weight": model.layers[0].weight.half()}, path),
    "adapter": lambda model, path: save_file({"weight": model.layers[4].weight}, path),
    "pt2": lambda model, path: torch.export.save(torch.export.export(model.layers.eval(), (torch.ones(2, 8),)), path),
    "edited checkpoint": lambda model, path: torch.save(torch.load(CKPT) | {"note": "mine"}, path),
    "onnx": as_onnx,
    "archive": as_archive,
    "no checksums": without_checksums,
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_another_programs_file_with_stale_weights_is_named_and_left_as_it_is(save):
    model, data = fit(h.Net())
    save(model, path := Path("run/theirs.pt2").resolve())
    before = path.read_bytes()
    assert str(path) in erasure_status("run", subjects="person0")[0]["held_by"]
    (reason,) = data.unlearn(subjects="person0").pending
    assert str(path) in reason and path.read_bytes() == before and main(["status", "run"]) == 3
    save(model, path)
    assert data.unlearn([]).done and main(["status", "run", "--subjects", "person0"]) == 0
    assert data.unlearn(subjects="person1", purge=True).deleted == [str(path)]


def test_the_weights_that_the_users_code_saves_after_each_epoch_are_known():
    class Saver(Callback):
        def on_train_epoch_end(self, trainer, model):
            torch.save(model.state_dict(), f"run/{trainer.current_epoch}.pt")

    options = {"enable_checkpointing": False, "max_epochs": 3}
    _, _, data = h.fit(h.Net(), budget=120, subjects=OWNERS, callbacks=[Saver()], options=options)
    assert len(record_request("run", subjects="person0").pending) == 3
    assert data.unlearn().done and not erasure_status("run", subjects="person0")[0]["held_by"]


@pytest.mark.sqlite_only
def test_a_backup_with_its_own_ledger_inside_the_project_is_named_and_left_as_it_is():
    _, data = fit()
    shutil.copytree("run", "snapshot")
    before = Path(shutil.move("snapshot", "run"), "model.ckpt").read_bytes()
    (reason,) = data.unlearn(subjects="person0").pending
    assert "snapshot/model.ckpt" in reason and Path("run/snapshot/model.ckpt").read_bytes() == before


def test_the_weights_of_a_probe_that_was_never_saved_are_known_and_untrained_ones_are_nobodys():
    _, model, data = h.fit(budget=120, options={"enable_checkpointing": False})
    torch.save(model.state_dict(), "run/head.pt")
    torch.save(h.Net().state_dict(), "run/initial.pt")
    h.fit(h.Net(), budget=120, options={"enable_checkpointing": False})
    (reason,) = data.unlearn([0]).pending
    assert "head.pt" in reason


def test_a_checkpoint_of_another_ledger_counts_for_the_weights_that_it_took_over():
    model, data = fit(h.Net())
    h.saved(h.Net(), "run/twin/model.ckpt", root="run/twin", budget=120)
    heir = h.Net()
    heir.load_state_dict(model.state_dict())
    h.saved(heir, "run/heir/model.ckpt", root="run/heir", options={"enable_checkpointing": False})
    (reason,) = data.unlearn(subjects="person0").pending
    assert "heir" in reason


def test_the_side_file_of_an_onnx_model_is_named_until_it_is_gone_too():
    model, data = fit(h.Net())
    as_onnx(model, "run/net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    assert any("net.data" in reason for reason in data.unlearn(subjects="person0").pending)
    Path("run/net.onnx").unlink()
    assert not data.unlearn([]).done and data.unlearn([], purge=True).done and not Path("run/net.data").exists()


def test_an_export_that_was_edited_is_not_overwritten():
    _, data = fit(h.Net())
    export = export_checkpoint(CKPT, "run/served.safetensors")
    export.write_bytes(edited := export.read_bytes()[:-4] + bytes(4))
    assert not data.unlearn(subjects="person0").done and export.read_bytes() == edited


def test_an_object_of_a_content_addressed_store_is_never_rewritten():
    _, data = fit()
    digest = hashlib.md5(Path(CKPT).read_bytes()).hexdigest()
    stored = copy_to(f"run/.dvc/cache/files/md5/{digest[:2]}/{digest[2:]}")
    (reason,) = data.unlearn(subjects="person0").pending
    assert ".dvc" in reason and hashlib.md5(stored.read_bytes()).hexdigest() == digest


def test_a_foreign_pickle_is_never_parsed(monkeypatch):
    _, data = fit()
    torch.save({"torch_unlearn": Path()}, "run/features.pt")
    folders = []
    monkeypatch.setattr("torch_unlearn.files.headers._Reader", lambda *arguments: folders.append(arguments[1]))
    assert data.unlearn(subjects="person0").done and not folders


def test_a_checkpoint_is_written_with_checksums_whatever_torch_was_told(request):
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.serialization.set_crc32_options(False)
    _, data = fit()
    copy_to("run/copy.ckpt")
    assert len(data.unlearn(subjects="person0").replaced) == 2 and not torch.serialization.get_crc32_options()


@pytest.mark.parametrize("fault", ["cut short", "denied"])
def test_a_file_that_cannot_be_read_keeps_a_request_pending_unless_it_is_skipped(fault, monkeypatch):
    def guarded(path, *arguments, real=os.open, **options):
        if fault == "denied" and str(path).endswith("theirs"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real(path, *arguments, **options)

    _, data = fit()
    copy_to("run/old/theirs").write_bytes(Path(CKPT).read_bytes()[:3000])
    monkeypatch.setattr(os, "open", guarded)
    (reason,) = data.unlearn(subjects="person0", purge=True).pending
    assert "theirs cannot be read" in reason and main(["status", "run", "--subjects", "person1"]) == 3
    h.write_settings('skip = ["ol*"]')
    assert data.unlearn([]).done and status("run")[0]["search"]["skipped"] == [str(Path("run/old").resolve())]


def test_a_datasets_own_folder_is_left_out_and_the_evidence_says_so():
    h.saved(dataset=ImageFolder(h.photos("run/photos")))
    search = status("run")[0]["search"]
    assert (search["files"], search["skipped"]) == (2 + bool(h.LEDGERS), [str(Path("run/photos").resolve())])


@pytest.mark.parametrize("folder", ["run", "run/moved"])
def test_the_leftover_of_a_killed_save_goes_wherever_its_folder_went(folder):
    _, data = fit()
    leftover = copy_to(f"{folder}/.model.ckpt.partial")
    leftover.write_bytes(leftover.read_bytes()[:-100])
    Path("run/.download.partial").write_text("another program's")
    assert data.unlearn(subjects="person0").done and [path.name for path in Path("run").rglob(".*")] == [
        ".download.partial"
    ]


def test_a_search_leaves_this_process_its_lock_on_a_database():
    _, data = fit()
    attempt = "import sqlite3; sqlite3.connect('run/mlflow.db', timeout=0).execute('BEGIN IMMEDIATE')"
    with closing(sqlite3.connect("run/mlflow.db", isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        data.unlearn(subjects="person0")
        assert b"locked" in subprocess.run([sys.executable, "-c", attempt], capture_output=True).stderr


def test_a_declared_copy_keeps_a_request_pending_until_it_is_untracked(capsys):
    fit()
    backup = Path(CKPT).read_bytes()
    assert main(["track", CKPT, "registry:churn/3"]) == 0 and unlearn_checkpoint(CKPT, subjects="stranger").done
    (reason,) = unlearn_checkpoint(CKPT, subjects="person0", purge=True).pending
    assert reason.endswith("torch-unlearn untrack registry:churn/3")
    Path(CKPT).write_bytes(backup)
    assert unlearn_checkpoint("run").replaced == [str(Path(CKPT).resolve())]
    capsys.readouterr()
    assert main(["status", "run", "--subjects", "person0"]) == 3
    assert capsys.readouterr().out.startswith("NOT SEEN, and may hold them: registry:churn/3")
    assert main(["untrack", "registry:churn/4", "run"]) == 2
    assert main(["untrack", "registry:churn/3", "run"]) == main(["apply", "run"]) == 0
    (found,) = erasure_status("run", subjects="person0")
    assert found["state"] == "erased" and {file["became"] for file in found["files"]} == {"replaced", "untracked"}


def test_a_model_that_is_not_here_is_named_first_until_it_is_said_to_be_gone(capsys):
    fit()
    Path(CKPT).rename("in_a_bucket")
    assert main(["status", "run", "--subjects", "person0"]) == 3
    assert capsys.readouterr().out.startswith(f"NOT SEEN, and may hold them: {Path(CKPT).resolve()}")
    assert main(["status", "run", "--subjects", "stranger"]) == 0
    h.write_settings('[tool.torch-unlearn.runs]\n"." = "job.py:build"')
    assert "is not here" in record_request(CKPT, subjects="person0").pending[0]
    assert (
        main(["untrack", CKPT, "run"])
        == main(["apply", "run"])
        == main(["status", "run", "--subjects", "person0"])
        == 0
    )
