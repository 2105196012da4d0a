"""Finding the ledger and its files after moves, copies, restores and losses."""

import errno
import os
import shutil
import sqlite3
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from tests import helpers as h
from torch_unlearn import (
    LinearProbe,
    UnlearningDataModule,
    UnlearningError,
    export_checkpoint,
    recover_ledger,
    reselect_checkpoint,
    unlearn_checkpoint,
    verify_checkpoint,
)
from torch_unlearn.checkpoint.status import status
from torch_unlearn.ledger.ledger import Ledger

pytestmark = pytest.mark.filterwarnings("ignore:The request is pending")

CKPT, LEDGER = "run/model.ckpt", Path("run/unlearning.sqlite")


def build(root="run", callbacks=(), **options):
    data = UnlearningDataModule(h.vectors(), ids=h.names(), **options)
    return h.trainer(root, 120, callbacks, max_epochs=1), LinearProbe(None, 3), data


def fit(root="run", callbacks=(), **options):
    """A probe on all examples, with the default ledger. Return its DataModule."""
    Path(options.get("ledger", LEDGER)).parent.mkdir(parents=True, exist_ok=True)
    trainer, model, data = build(root, callbacks, **options)
    trainer.fit(model, data)
    trainer.save_checkpoint(Path(root, "model.ckpt"))
    return data


def holding(name="img_0000.jpg", folder="."):
    return h.holders(name.encode(), folder)


def places(*paths):
    return sorted(str(Path(path).absolute()) for path in paths)


def mode(path):
    return Path(path).stat().st_mode & 0o777


@pytest.mark.parametrize("sign", [".git", "pyproject.toml", None])
def test_runs_share_a_ledger_from_any_working_folder(sign, monkeypatch):
    project = Path("project").absolute()
    for folder in ("scripts", "notebooks"):
        (project / folder).mkdir(parents=True)
    if sign:
        (project / sign).touch()
    for start, root in (("scripts" if sign else ".", "runs/a"), ("notebooks", "notebooks/b"), ("..", "runs/c")):
        monkeypatch.chdir(project / start)
        data = fit(project / root)
    assert list(Path().rglob("*.sqlite")) == [Path("project/unlearning.sqlite")]
    assert len(holding()) == len(data.unlearn([0]).replaced) == 6 and not holding()


def test_a_run_finds_its_ledger_through_the_checkpoints_in_its_output_folder(monkeypatch):
    output = Path("output").absolute()
    for start in ("first", "second"):
        (output.parent / start).mkdir()
        monkeypatch.chdir(output.parent / start)
        data = fit(".", [ModelCheckpoint(output)])
        assert len(data.queried_ids) == (120 if start == "first" else 119)
        data.unlearn([0])


@pytest.mark.parametrize("ledger", ["project/unlearning.sqlite", "project/logs/unlearning.sqlite"])
def test_a_copied_project_has_its_own_history(ledger):
    fit("project/logs", [ModelCheckpoint("project/ckpts", save_last=True)], ledger=ledger)
    export_checkpoint("project/ckpts/last.ckpt", "project/served.safetensors")
    shutil.copytree("project", "copy")
    original = h.contents("project")
    receipt = unlearn_checkpoint("copy/ckpts/last.ckpt", ids="img_0000.jpg")
    assert receipt.done and len(receipt.replaced) == 4 and not holding(folder="copy")
    assert h.contents("project") == original
    copy = h.contents("copy")
    assert unlearn_checkpoint("project/ckpts/last.ckpt", ids="img_0001.jpg").done and h.contents("copy") == copy
    assert len(holding(folder="project")) == 3


def test_a_copy_that_shares_the_ledger_leaves_the_original_alone_and_says_so():
    fit("project/logs", [ModelCheckpoint("project/ckpts", save_last=True)], ledger="vault/erased.sqlite")
    shutil.copytree("project", "copy")
    original = h.contents("project")
    receipt = unlearn_checkpoint("copy/ckpts/last.ckpt", ids="img_0000.jpg")
    assert len(receipt.pending) == 3 and not holding(folder="copy") and h.contents("project") == original
    assert unlearn_checkpoint("project/ckpts/last.ckpt").done and not holding()


@pytest.mark.parametrize("ledger", ["project/unlearning.sqlite", "vault/erased.sqlite"])
@pytest.mark.parametrize("new", ["renamed", "archive/2027/project"])
def test_a_moved_project_keeps_its_files_and_erasures(ledger, new):
    fit("project/logs", [ModelCheckpoint("project/ckpts", save_last=True)], ledger=ledger).unlearn([1])
    Path(new).parent.mkdir(parents=True, exist_ok=True)
    shutil.move("project", new)
    receipt = unlearn_checkpoint(f"{new}/ckpts/last.ckpt", ids="img_0000.jpg")
    assert receipt.done and len(receipt.replaced) == 3 and not receipt.skipped and not holding()
    assert fit(f"{new}/logs").queried_ids == h.names()[2:]


def test_moved_renamed_and_copied_files_are_found_and_a_lost_one_is_named():
    data = fit(ledger=LEDGER)
    for name in ("served", "mailed"):
        export_checkpoint(CKPT, f"run/{name}.safetensors")
    Path("run/kept").mkdir()
    shutil.move("run/served.safetensors", "run/kept/v1.safetensors")
    shutil.move(next(Path("run/checkpoints").iterdir()), "run/kept/best")
    shutil.copy(CKPT, "run/model.ckpt.bak")
    Path("run/mailed.safetensors").unlink()
    receipt = data.unlearn([0])
    assert sorted(receipt.replaced) == places(CKPT, "run/model.ckpt.bak", "run/kept/best", "run/kept/v1.safetensors")
    assert receipt.skipped == places("run/mailed.safetensors") and receipt.done and not holding()


@pytest.mark.parametrize("path", ["run/served.safetensors", "run/other.ckpt"])
def test_a_file_that_is_rolled_back_is_stale_until_a_request_touches_a_core(path):
    data = fit()
    export_checkpoint(CKPT, "run/served.safetensors")
    data.trainer.save_checkpoint("run/other.ckpt")
    backup = Path(path).read_bytes()
    data.unlearn([0])
    Path(path).write_bytes(backup)
    assert [file["path"] for file in status("run")[0]["files"] if file["state"] != "clean"] == places(path)
    assert unlearn_checkpoint(CKPT, ids="stranger").done and Path(path).read_bytes() == backup
    assert unlearn_checkpoint(CKPT, ids="img_0000.jpg").replaced == places(path)
    assert Path(path).read_bytes() != backup and not holding()


@pytest.mark.parametrize("loss", ["missing", "empty", "older"])
def test_a_lost_ledger_is_refused_everywhere_until_it_is_recovered(loss):
    data = fit(ledger=LEDGER)
    export_checkpoint(CKPT, "run/served.safetensors")
    backup = LEDGER.read_bytes()
    data.unlearn([0])
    LEDGER.unlink() if loss == "missing" else LEDGER.write_bytes(backup if loss == "older" else b"")
    before = h.contents()
    for use in (
        fit,
        lambda: fit(ledger=LEDGER),
        lambda: data.unlearn([1]),
        lambda: unlearn_checkpoint(CKPT, ids="img_0001.jpg"),
        lambda: reselect_checkpoint(CKPT, build),
        lambda: export_checkpoint(CKPT, "run/new.safetensors"),
        lambda: status("run"),
    ):
        with pytest.raises(UnlearningError, match="torch-unlearn recover"):
            use()
        assert h.contents() == before
    assert recover_ledger(CKPT) == LEDGER.absolute()
    receipt = unlearn_checkpoint(CKPT, ids=h.names()[:2])
    assert receipt.done and len(receipt.replaced) == 3 and receipt.request > 1 and verify_checkpoint(CKPT)
    assert fit().queried_ids == h.names()[2:]


def test_an_older_ledger_is_noticed_also_after_a_recovery():
    data = fit(ledger=LEDGER)
    LEDGER.unlink()
    recover_ledger(CKPT)
    backup = LEDGER.read_bytes()
    data.unlearn([0])
    LEDGER.write_bytes(backup)
    with pytest.raises(UnlearningError, match="older than its files"):
        fit()


def test_a_recovered_ledger_knows_positions_by_the_core():
    owners = [index // 6 for index in range(120)]
    h.saved(subjects=owners)
    LEDGER.unlink()
    recover_ledger(CKPT)
    assert unlearn_checkpoint(CKPT, [118, 119], subjects=[0]).done
    assert h.fit(subjects=owners, budget=120)[2].queried_ids == list(range(6, 118))


def test_foreign_files_block_nothing_and_are_never_overwritten():
    data = fit(ledger=LEDGER)
    h.saved(path="run/colleague/model.ckpt", root="run/colleague", ids=h.names(), budget=120)
    for name in ("unlearning.sqlite", "run/notes.ckpt", "run/theirs.safetensors"):
        Path(name).write_text("some notes of mine, long enough to be read as a header" * 9)
    Path("run/nowhere.ckpt").symlink_to("gone")
    Path("run/loop.ckpt").symlink_to("loop.ckpt")
    os.mkfifo("run/pipe")
    before = h.contents()
    with pytest.raises(UnlearningError, match="would be lost"):
        export_checkpoint(CKPT, "run/theirs.safetensors")
    receipt = unlearn_checkpoint(CKPT, ids="img_0000.jpg")
    changed = [path for path, content in before.items() if path.read_bytes() != content]
    assert receipt.done and len(receipt.replaced) == 2 and places(*changed) == places(LEDGER, *receipt.replaced)
    assert data.unlearn([]).done and len(fit().queried_ids) == 119


def test_a_file_that_may_not_be_read_holds_up_only_the_requests_that_concern_it(monkeypatch):
    def guarded(path, *arguments, real=Path.open, **options):
        if path.name == "colleague.ckpt":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real(path, *arguments, **options)

    fit().trainer.save_checkpoint("run/colleague.ckpt")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", guarded)
        assert "colleague.ckpt holds" in unlearn_checkpoint(CKPT, ids="img_0000.jpg").pending[0]
        assert unlearn_checkpoint(CKPT, ids="stranger").done
    assert unlearn_checkpoint(CKPT).replaced == places("run/colleague.ckpt") and not holding()


def test_files_with_names_are_private_and_a_replaced_file_keeps_its_permissions():
    trainer, _, data = h.saved(h.Net(), ids=h.names())
    export = export_checkpoint(CKPT, "run/served.safetensors")
    best = Path(trainer.checkpoint_callback.best_model_path)
    assert {mode(path) for path in (CKPT, LEDGER, best)} == {0o600}
    for path in (Path(CKPT), export, best):
        path.chmod(0o640)
    receipt = data.unlearn(data.queried_indices[:9])
    assert receipt.deleted == places(best) and [mode(path) for path in receipt.replaced] == [0o640] * 3


def test_a_users_links_follow_the_model():
    trainer, model, data = h.saved(h.Net())
    best = Path(trainer.checkpoint_callback.best_model_path).absolute()
    Path("run/production.ckpt").symlink_to(best)
    Path("run/final.ckpt").symlink_to("model.ckpt")
    os.link(CKPT, "run/hard.ckpt")
    assert data.unlearn(data.queried_indices[:9]).done and not best.exists()
    assert all(h.same(h.weights(f"run/{name}.ckpt"), model) for name in ("production", "final", "hard"))
    assert Path("run/production.ckpt").is_symlink() and Path("run/final.ckpt").is_symlink()


@pytest.mark.parametrize("make_model", [h.Net, lambda: None])
def test_a_link_that_had_to_be_a_copy_is_updated(make_model, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    _, model, data = h.fit(make_model(), callbacks=[ModelCheckpoint("run/ckpts", save_last="link")], ids=h.names())
    erased = data.queried_ids[:9]
    assert data.unlearn(ids=erased).done and not holding(erased[0])
    assert h.same(h.weights("run/ckpts/last.ckpt"), model)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs the list of mapped files")
def test_no_file_is_mapped_while_it_is_replaced_and_no_folder_needs_to_sync(monkeypatch):
    def replace(source, path, real=os.replace):
        assert str(path) not in Path("/proc/self/maps").read_text()
        real(source, path)

    def fsync(descriptor):
        if Path(f"/proc/self/fd/{descriptor}").is_dir():
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(os, "fsync", fsync)
    fit()
    assert unlearn_checkpoint(CKPT, ids="img_0000.jpg").done and not holding()


def test_every_commit_of_a_request_survives_a_power_cut(monkeypatch):
    levels = []

    class Watched(sqlite3.Connection):
        def __exit__(self, *error):
            levels.append(self.execute("PRAGMA synchronous").fetchone()[0])
            return super().__exit__(*error)

    def connect(*arguments, real=sqlite3.connect, **options):
        return real(*arguments, **options, factory=Watched)

    data = fit()
    monkeypatch.setattr(sqlite3, "connect", connect)
    data.unlearn([0])
    # 3 is EXTRA, the only level that syncs the folder once the journal is deleted.
    assert set(levels) == {3}


def test_a_request_that_touches_nothing_reads_no_earlier_erasure(monkeypatch):
    def query(ledger, *arguments, real=Ledger.query):
        rows = real(ledger, *arguments)
        sizes.append(len(repr(rows)))
        return rows

    data, sizes, totals = fit(subjects=list(range(120))), [], []
    monkeypatch.setattr(Ledger, "query", query)
    for count in (10, 10_000):
        data.unlearn(subjects=range(1000, 1000 + count))
        sizes.clear()
        assert not unlearn_checkpoint(CKPT, subjects=f"stranger{count}").retrained
        totals.append(sum(sizes))
    assert totals[1] < 1.1 * totals[0]
