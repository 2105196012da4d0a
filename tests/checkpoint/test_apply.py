"""A day's tickets are recorded without any code, and a night's `apply` finishes them in every model."""

import json
import shutil
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from tests import helpers as h
from tests.crashes import FORK, killed_at_each_sync
from torch_unlearn import (
    LinearProbe,
    UnlearningDataModule,
    UnlearningError,
    apply_requests,
    erasure_status,
    export_checkpoint,
    record_request,
    reselect_checkpoint,
    unlearn_checkpoint,
    verify_checkpoint,
)
from torch_unlearn.checkpoint.status import status
from torch_unlearn.cli.main import main

OWNERS = [f"person{index // 6}" for index in range(120)]
JOB = f"import sys\nglobals().update(vars(sys.modules[{__name__!r}]))"
pytestmark = pytest.mark.filterwarnings("ignore:The request is pending")


class Hook(Callback):
    """Counts the fits, and does something in the middle of the next."""

    fits, during = 0, None

    def on_train_epoch_end(self, trainer, model):
        Hook.fits += 1
        if (work := Hook.during) is not None:
            Hook.during = None
            work()


class Tuned(h.Net):
    def __init__(self, decay=0.1):
        super().__init__()
        self.save_hyperparameters()


def build(name, model=None, seed=0, budget=120, **options):
    data = UnlearningDataModule(h.vectors(seed=seed), batch_size=32, **{"subjects": OWNERS} | options)
    root = Path("run", name) if Path("run").is_dir() else Path(name)
    return h.trainer(root, budget, [Hook()], max_epochs=1), model or Tuned(), data


def churn():
    return build("churn")


def fraud():
    return build("fraud", seed=1)


def other_decay():
    return build("churn", Tuned(0.2))


def exits():
    sys.exit(0)


def broken():
    raise ImportError("no module named pandas")


def train(name, built):
    built[0].fit(*built[1:])
    built[0].save_checkpoint(path := f"run/{name}/model.ckpt")
    return path


def entries(**runs):
    lines = "".join(f'"{name.replace("_", "/*")}" = "{entry}"\n' for name, entry in runs.items())
    Path("run/pyproject.toml").write_text(
        f'[tool.torch-unlearn]\nledger = "unlearning.sqlite"\n[tool.torch-unlearn.runs]\n{lines}'
    )


def is_pending():
    return [request["done"] is None for request in status("run")[0]["requests"]]


@pytest.fixture(autouse=True)
def project(monkeypatch):
    Path("run").mkdir()
    Path("run/job.py").write_text(JOB)
    assert main(["init", "run"]) == 0
    entries(churn="job.py:churn", fraud="job.py:fraud")
    monkeypatch.setattr(sys, "path", list(sys.path))
    Hook.during = None


def test_many_tickets_take_one_retraining_a_run(capsys):
    paths = [train("churn", churn()), train("fraud", fraud())]
    export_checkpoint(paths[0], "run/served.pt2", churn)
    probe = train("probe", build("probe", LinearProbe(None, 3)))
    Path("day.csv").write_text("subject,ticket\nperson0,T-1\nperson1,T-2\n")
    assert main(["forget", "run", "--file", "day.csv"]) == 3
    receipt = record_request("run", subjects="person2", reference="T-3")
    assert (
        not receipt.done and receipt.removed == list(range(12, 18)) and str(Path(probe).resolve()) in receipt.replaced
    )
    assert record_request("run", subjects="stranger").done and is_pending() == [True, True, False]

    Hook.fits = 0
    receipt = apply_requests("run")
    assert receipt.done and Hook.fits == 2 and str(Path("run/served.pt2").resolve()) in receipt.replaced
    assert not any(h.holders(f'"person{number}"'.encode(), "run") for number in range(3)) and not any(is_pending())
    assert verify_checkpoint(paths[0], churn) and verify_checkpoint(paths[1], fraud)
    Hook.fits = 0
    assert main(["apply", "run"]) == main(["status", "run"]) == 0 and not Hook.fits
    assert "reference 'T-1', 'T-2'" in capsys.readouterr().out


def test_purge_spares_the_checkpoints_of_the_run_that_is_named():
    path = train("churn", churn())
    entries()
    receipt = unlearn_checkpoint(path, subjects="person0", purge=True)
    assert not receipt.done and not receipt.deleted


def test_a_build_that_comes_with_a_project_is_that_of_the_run_in_its_root():
    paths = train("churn", churn()), train("fraud", fraud())
    (reason, _) = unlearn_checkpoint("run", subjects="person0", build=churn).pending
    assert "fraud" in reason and verify_checkpoint(paths[0], churn)
    with pytest.warns(UserWarning, match="No run of"):
        assert unlearn_checkpoint("run", subjects="stranger", build=lambda: build("elsewhere")).done


def test_a_run_without_an_entry_is_named_once_with_the_line_that_finishes_it():
    train("churn", churn())
    entries()
    record_request("run", subjects="person0")
    (reason,) = apply_requests("run").pending
    assert reason.endswith('"churn" = "FILE.py:FUNCTION"')
    with Path("run/pyproject.toml").open("a") as file:
        file.write(reason.rpartition(": ")[2].replace("FILE.py:FUNCTION", "job.py:churn"))
    assert apply_requests("run").done


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("other_decay", "decay was 0.1 and is 0.2"),
        ("broken", "no module named pandas"),
        ("absent", "no function"),
        ("exits", "ended the program"),
    ],
)
def test_a_wrong_build_retrains_nothing_and_holds_up_no_other_run(entry, cause):
    path = train("churn", churn())
    train("fraud", fraud())
    entries(churn=f"job.py:{entry}", fraud="job.py:fraud")
    before = Path(path).read_bytes()
    assert main(["forget", path, "--subjects", "person0", "--build", f"run/job.py:{entry}", "--purge"]) == 3
    (reason,) = apply_requests("run", purge=True).pending
    assert cause in reason and Path(path).read_bytes() == before and not h.holders(b'"person0"', "run/fraud")


def test_the_runs_of_a_sweep_are_deleted_only_once_they_are_stale():
    stale = [train(f"sweep/{number}", build(f"sweep/{number}")) for number in range(2)]
    clean = train("sweep/2", build("sweep/2", seed=1, subjects=[f"other{index}" for index in range(120)]))
    promoted = Path(shutil.copy(stale[0], "run/production.ckpt"))
    entries(sweep_="delete")
    record_request("run", subjects="person0")
    receipt = apply_requests("run")
    assert "torch-unlearn apply" not in receipt.pending[0]
    assert len(receipt.deleted) == 4 and Path(clean).exists() and promoted.exists() and not receipt.done
    assert apply_requests("run", purge=True).done and not promoted.exists()


def test_apply_reads_a_dataset_for_a_run_without_subjects():
    everyone = train("probe", build("probe", LinearProbe(None, 3), subjects=None))
    train("churn", build("churn", budget=24))
    assert "it has no subjects" in "".join(record_request("run", subjects="person0").pending)
    assert apply_requests("run").done and LinearProbe.load_from_checkpoint(everyone).head.queried_ids[0] == 6


def test_a_doubtful_name_holds_up_no_other():
    train("probe", build("probe", LinearProbe(None, 3), ids=h.names()))
    receipt = record_request("run", ids=["IMG_0001.JPG", "img_0002.jpg", "person3"], subjects=["person1"])
    assert not receipt.done and receipt.removed == [h.names()[index] for index in (2, *range(6, 12))]
    assert [one["outcome"] for one in receipt.outcomes] == ["removed", "removed", "refused", "refused"]
    assert [one["state"] for one in erasure_status("run", ids=h.names()[1:3])] == ["in use", "erased"]


def test_an_id_is_sent_to_a_project_only_where_it_has_one_meaning():
    with pytest.raises(UnlearningError, match="or it has none"):
        record_request("run", ids=[5])
    path = train("a", build("a", LinearProbe(None, 3)))
    assert record_request("run", ids=[5]).removed == [5]
    train("b", build("b", LinearProbe(None, 3), seed=1))
    with pytest.raises(UnlearningError, match="Send it to a checkpoint"):
        record_request("run", ids=[6])
    assert (
        record_request(path, ids=[6]).done
        and len(LinearProbe.load_from_checkpoint("run/b/model.ckpt").head.queried_ids) == 120
    )


@pytest.mark.parametrize("action", ["apply", "reselect"])
def test_requests_go_on_during_a_retraining_and_do_not_stop_it(action):
    path = train("churn", churn())
    export = export_checkpoint(path, "run/served.safetensors")
    home, before = Path("run").resolve(), export.read_bytes()

    def desk():
        codes = [main(["forget", str(home), "--subjects", name]) for name in ("person1", "stranger")]
        codes += [main(["status", str(home)]), main(["apply", str(home)])]
        (home.parent / "codes.json").write_text(json.dumps(codes))

    def during():
        (child := FORK.Process(target=desk)).start()
        child.join(60)

    record_request("run", subjects="person0")
    Hook.during, Hook.fits = during, 0
    if action == "apply":
        receipt = apply_requests("run")
        assert receipt.done and receipt.later == 1
    else:
        reselect_checkpoint(path, churn)
    assert json.loads(Path("codes.json").read_text()) == [3, 0, 3, 3] and Hook.fits == 1
    assert not h.holders(b'"person0"', "run") and export.read_bytes() != before
    assert [one["state"] for one in erasure_status("run", subjects=["person0", "person1"])] == ["erased", "pending"]
    assert apply_requests("run").done and not h.holders(b'"person1"', "run") and verify_checkpoint(path, churn)


@pytest.mark.parametrize("model", [Tuned, lambda: LinearProbe(None, 3)])
def test_a_request_during_a_selection_reaches_that_core(model):
    class Interrupted(h.Watched):
        def __getitem__(self, index):
            if len(self.reads) == 60:
                record_request("run", subjects="person0")
            return super().__getitem__(index)

    trainer, built, _ = build("churn", model())
    trainer.fit(built, data := UnlearningDataModule(Interrupted(h.vectors()), subjects=OWNERS, batch_size=32))
    assert data.queried_ids == list(range(6, 120))
    assert h.same(built, h.fit_survivors(data, model(), budget=120, batch_size=32, options={"max_epochs": 1})[1])


def test_four_processes_at_once_lose_nothing():
    path = train("churn", churn())
    train("probe", build("probe", LinearProbe(None, 3)))

    def work(first):
        for number in range(first, first + 3):
            record_request("run", subjects=f"person{number}")
            apply_requests("run") if number % 2 else status("run")

    children = [FORK.Process(target=work, args=(first,)) for first in range(0, 12, 3)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 4 and len(is_pending()) == 12
    for one in erasure_status("run", subjects=sorted(set(OWNERS[:72]))):
        assert not (one["requests"][0]["done"] and h.holders(f'"{one["name"]}"'.encode(), "run"))
    assert apply_requests("run").done and not any(is_pending()) and verify_checkpoint(path, churn)
    assert LinearProbe.load_from_checkpoint("run/probe/model.ckpt").head.queried_ids == list(range(72, 120))


def test_killed_at_each_step_the_next_apply_finishes():
    export_checkpoint(train("churn", churn()), "run/served.safetensors")
    record_request("run", subjects="person0")
    fresh = h.fit(
        Tuned(),
        [h.vectors()[n] for n in range(6, 120)],
        "fresh",
        120,
        options={"max_epochs": 1},
        ids=range(6, 120),
        batch_size=32,
    )[1]
    for _ in killed_at_each_sync(lambda: apply_requests("run")):
        assert is_pending() == [True] or not h.holders(b'"person0"', "run")
        assert apply_requests("run").done and main(["status", "run"]) == 0 and not list(Path("run").rglob(".*"))
        assert all(h.same(h.weights(path), fresh) for path in Path("run").rglob("*.ckpt"))


def test_a_lock_that_cannot_be_had_leaves_the_request_recorded_and_the_files_alone():
    path = train("probe", build("probe", LinearProbe(None, 3)))
    before = Path(path).read_bytes()
    Path("run/unlearning.sqlite.lock").unlink()
    Path("run/unlearning.sqlite.lock").mkdir()
    assert main(["forget", "run", "--subjects", "person0"]) == 3 and Path(path).read_bytes() == before
    Path("run/unlearning.sqlite.lock").rmdir()
    assert is_pending() == [True] and apply_requests("run").done


def test_the_evidence_gives_each_file_the_time_at_which_it_was_replaced():
    first, second = train("churn", churn()), train("fraud", fraud())
    unlearn_checkpoint(first, subjects="person0", build=churn)
    written = Path(first).stat().st_mtime
    time.sleep(1.1)
    unlearn_checkpoint(second, build=fraud)
    times = {file["path"]: file["time"] for file in erasure_status("run", subjects="person0")[0]["files"]}
    said = [datetime.fromisoformat(times[str(Path(path).resolve())]).timestamp() for path in (first, second)]
    assert said == [int(written), int(Path(second).stat().st_mtime)] and said[0] < said[1]


def test_a_pinned_ledger_is_used_from_anywhere_and_never_made_again(monkeypatch, capsys):
    for folder in ("project", "vault"):
        Path(folder).mkdir()
    Path("project/pyproject.toml").write_text('[project]\nname = "mine"')
    monkeypatch.chdir("project")
    assert main(["init", "--ledger", "../mnt/erased.sqlite"]) == 2
    assert main(["init", "--ledger", "../vault/erased.sqlite"]) == main(["init"]) == 0
    assert "[tool.torch-unlearn]" in capsys.readouterr().out and main(["forget", ".", "--subjects", "person0"]) == 0
    trainer, model, data = build("../scratch", LinearProbe(None, 3))
    trainer.fit(model, data)
    assert data.queried_ids[0] == 6
    Path("../vault/erased.sqlite").unlink()
    trainer, model, data = build("../other", LinearProbe(None, 3))
    with pytest.raises(UnlearningError, match="no ledger at"):
        trainer.fit(model, data)


def test_a_named_ledger_whose_folder_is_missing_is_refused():
    with pytest.raises(UnlearningError, match="not mounted"):
        h.fit(ledger="mnt/shared/unlearning.sqlite")
    assert not Path("mnt").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[tool.torch-unlearn]\nledger = unquoted", "not valid TOML"),
        ("[tool.torch-unlearn]\nledgr = 'a'", "'ledgr'"),
        ("[tool.torch-unlearn.runs]\nrun.v1 = 'delete'", "in quotes"),
    ],
)
def test_bad_settings_are_refused_by_name(text, cause):
    Path("run/pyproject.toml").write_text(text)
    with pytest.raises(UnlearningError, match=cause):
        apply_requests("run")


def test_a_build_sees_none_of_the_commands_arguments(monkeypatch):
    train("churn", churn())
    Path("run/job.py").write_text(f"import argparse\nargparse.ArgumentParser().parse_args()\n{JOB}")
    monkeypatch.setattr(sys, "argv", ["torch-unlearn", "apply"])
    record_request("run", subjects="person0")
    assert apply_requests("run").done and sys.argv == ["torch-unlearn", "apply"]


def logged(decay=0.1, **options):
    data = UnlearningDataModule(h.vectors(), subjects=OWNERS, batch_size=32, **options)
    root = "run" if Path("run").is_dir() else "."
    return h.trainer(root, 120, max_epochs=1, logger=CSVLogger(root)), Tuned(decay), data


def test_runs_that_share_a_root_are_named_by_their_own_folders():
    for trainer, model, data in (logged(), logged(0.2)):
        trainer.fit(model, data)
    record_request("run", subjects="person0")
    lines = [reason.rpartition(": ")[2] for reason in apply_requests("run").pending]
    assert sorted(lines) == [f'"lightning_logs/version_{n}/checkpoints" = "FILE.py:FUNCTION"' for n in (0, 1)]


def test_a_build_without_the_validation_that_steered_the_run_retrains_nothing():
    def steered(**options):
        _, model, data = logged(**options)
        return h.trainer("run", 120, [ModelCheckpoint(monitor="val_loss")] * bool(options), max_epochs=1), model, data

    held_out = [f"other{index}" for index in range(120)]
    path = train("churn", steered(val_dataset=h.vectors(seed=5), val_subjects=held_out))
    assert "validates was True and is False" in unlearn_checkpoint(path, None, steered, subjects="person0").pending[0]


def test_a_copied_project_recovers_its_own_ledger_and_retrains_into_the_same_folder():
    trainer, model, data = logged()
    trainer.fit(model, data)
    entries(**{".": "job.py:logged"})
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns("unlearning.sqlite*"))
    assert main(["recover", "copy"]) == 0 and not status("run")[0]["requests"]
    Path("run").rename("original")
    record_request("copy", subjects="person0")
    assert apply_requests("copy").done
    assert [path.parent.parent.name for path in Path("copy").rglob("*.ckpt")] == ["version_0"]


def test_a_recovered_project_works_after_a_move():
    export_checkpoint(train("churn", churn()), "run/served.safetensors")
    Path("run/unlearning.sqlite").unlink()
    Path("run").rename("moved")
    assert main(["recover", "moved"]) == main(["status", "moved"]) == 0
    assert not record_request("moved", subjects="person0").done
    receipt = apply_requests("moved")
    assert receipt.done and str(Path("moved/served.safetensors").resolve()) in receipt.replaced
