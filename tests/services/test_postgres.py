"""What is particular to a ledger on a server."""

import json
import multiprocessing
import os
import runpy
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest
import torch

from tests import helpers as h
from tests import servers
from tests.crashes import FORK
from tests.lightning import kit
from torch_unlearn import (
    LinearProbe,
    PendingError,
    UnlearningError,
    apply_requests,
    erasure_status,
    export_checkpoint,
    export_status,
    record_request,
    recover_ledger,
    unlearn_checkpoint,
    verify_checkpoint,
)
from torch_unlearn.checkpoint.opened import Opened
from torch_unlearn.checkpoint.status import status
from torch_unlearn.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:The request is pending")
CKPT, OWNERS = kit.PATH, kit.OWNERS
CONFIG = """
model: {class_path: torch_unlearn.LinearProbe}
data:
  train_dataset: {class_path: torch_unlearn.ImageFolder, init_args: {root: photos}}
trainer:
  {default_root_dir: run, accelerator: cpu, max_epochs: 1, callbacks: [{class_path: torch_unlearn.SelectiveSampling}]}
"""


def pin(url, folder=".", more=""):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "pyproject.toml").write_text(f'[tool.torch-unlearn]\nledger = "{url}"\n{more}')


def plain(url):
    return url.replace(f":{servers.IN_A_URL}", "")


@pytest.mark.parametrize("where", ["before the host", "as an option"])
def test_no_password_is_written_or_printed(where, postgres, capfd):
    url = postgres.new_database()
    url = url if where == "before the host" else f"{plain(url)}?password={servers.IN_A_URL}"
    h.photos("photos"), Path("config.yaml").write_text(CONFIG)
    assert main(["init", "--ledger", url]) == main(["fit", "--config", "config.yaml", f"--data.ledger={url}"]) == 0
    (path,) = map(str, Path("run").rglob("model.ckpt"))
    export_checkpoint(path, "served.safetensors")
    for command in (["forget", path, "--ids", "cat/0.png", "--json"], ["status", url], ["report", "."]):
        assert main(command) == 0
    assert main(["status", url.replace("9@", "8@").replace("/d", "/e", 2)]) == 2
    printed = "".join(capfd.readouterr())
    assert "127.0.0.1" in printed and "same" not in printed.replace("the same", "")
    assert not h.holders(b"s@same") and not h.holders(b"%40same")
    assert (
        b"127.0.0.1" not in Path("served.safetensors").read_bytes()
        and export_status("served.safetensors")["may_be_served"]
    )


def test_lightnings_own_command_line_saves_no_password(new_ledger, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    from torch_unlearn import UnlearningDataModule

    h.photos("photos"), Path("config.yaml").write_text(CONFIG), monkeypatch.setattr("sys.argv", ["train.py"])
    arguments = ["fit", "--config", "config.yaml", f"--data.ledger={new_ledger()}"]
    LightningCLI(datamodule_class=UnlearningDataModule, args=arguments)
    assert h.holders(b"ledger: postgresql://desk@") and not h.holders(b"%40same")


def test_a_server_that_is_down_or_empty_is_refused_and_no_ledger_is_made(postgres):
    for url, cause in (
        (f"postgresql://desk@127.0.0.1:{servers.free_port()}/x", "Check that its server is up"),
        (postgres.new_database(), "There is no ledger in"),
    ):
        pin(url)
        for use in (lambda: h.fit(ledger=None), lambda: record_request(".", subjects="ann")):
            with pytest.raises(UnlearningError, match=cause):
                use()
    assert not list(Path().rglob("*.sqlite"))


def test_a_checkpoint_alone_makes_nobody_connect(new_ledger, monkeypatch):
    h.saved(ledger=(url := new_ledger()))
    monkeypatch.setattr("torch_unlearn.files.project.NAMED", {})
    for use in (lambda: LinearProbe.load_from_checkpoint(CKPT), lambda: h.fit(ledger=None)):
        with pytest.raises(UnlearningError, match=r"pin it in pyproject\.toml"):
            use()
    pin(plain(url))
    assert verify_checkpoint(CKPT)


def test_a_file_of_another_machine_keeps_a_request_pending(new_ledger, monkeypatch):
    pin(url := new_ledger(), "desk")
    h.saved(ledger=url, subjects=OWNERS, budget=120, options={"enable_checkpointing": False})
    content, trainer = Path(CKPT).read_bytes(), socket.gethostname()
    shutil.rmtree("run"), monkeypatch.setattr(socket, "gethostname", lambda: "desk")
    (reason,) = record_request("desk", subjects="person00").pending
    assert "is not here" in reason and not apply_requests("desk").done
    Path("run").mkdir(), Path(CKPT).write_bytes(content), monkeypatch.setattr(socket, "gethostname", lambda: trainer)
    assert apply_requests("desk").done
    shutil.rmtree("run"), monkeypatch.setattr(socket, "gethostname", lambda: "desk")
    assert not record_request("desk", subjects="person01").done
    assert main(["untrack", "run", "desk"]) == main(["apply", "desk"]) == 0


@pytest.mark.parametrize("old", ["today", "format2"])
def test_init_moves_a_ledger_whole_and_closes_its_file(old, postgres, new_ledger):
    if old == "today":
        trainer, _, _ = h.saved(subjects=OWNERS, budget=120)
        record_request("run", subjects="person00", reference="T-1")
    else:
        shutil.copytree(h.REPO / "tests/files/format2", "run")
    before, url = status("run"), postgres.new_database()
    assert main(["init", "run", "--ledger", url]) == 2
    for _ in range(2):
        assert main(["init", "run", "--ledger", url, "--from", "run/unlearning.sqlite"]) == 0
    after = status("run")
    assert after[0]["ledger"] == plain(url)
    assert [(one["files"], one["requests"]) for one in after] == [(one["files"], one["requests"]) for one in before]
    if old == "today":
        with pytest.raises(UnlearningError, match="moved to a server"):
            trainer.datamodule.run.sets.own_ledger.add_request("forget", "")
        assert unlearn_checkpoint(CKPT, subjects="person01").retrained
        Path("run/unlearning.sqlite").unlink()
        assert len(h.fit(ledger=None, subjects=OWNERS, budget=120)[2].queried_subjects) == 28


def test_a_ledger_is_not_moved_over_another(new_ledger):
    h.fit(ledger=(url := new_ledger()), root="other"), h.fit()
    assert main(["init", "run", "--ledger", url, "--from", "run"]) == 2 and record_request("run", ids=[0]).request == 1


def test_a_lost_database_is_noticed_and_recovered(new_ledger, postgres):
    pin(url := new_ledger())
    h.saved(ledger=None, subjects=OWNERS, budget=120)[2].unlearn(subjects="person00")
    postgres.run("DROP SCHEMA torch_unlearn CASCADE", url.rpartition("/")[2])
    assert main(["init"]) == 2 and str(recover_ledger(CKPT)) == plain(url)
    assert record_request(".", subjects="person01").retrained


def test_a_reader_needs_no_right_to_write(new_ledger, postgres):
    h.saved(ledger=(url := new_ledger()), subjects=OWNERS)
    name = url.rpartition("/")[2]
    postgres.run(f"CREATE ROLE {name} LOGIN PASSWORD 'x' IN ROLE pg_read_all_data")
    reader = f"postgresql://{name}:x@{url.rpartition('@')[2]}"
    assert erasure_status("run", subjects="ann", ledger=reader)[0]["state"] == "unknown"
    with pytest.raises(UnlearningError, match="permission denied"):
        record_request("run", subjects="ann", ledger=reader)


def test_a_retraining_that_has_lost_its_lock_replaces_no_file(new_ledger, postgres, monkeypatch):
    _, _, data = kit.train(build := kit.builder(callbacks=lambda: [kit.AtStep()], ledger=new_ledger()))
    before = Path(CKPT).read_bytes()

    def restart(_):
        kit.AtStep.action = None
        postgres.stop(), postgres.start()

    monkeypatch.setattr(kit.AtStep, "action", restart)
    with pytest.raises(PendingError):
        unlearn_checkpoint(CKPT, data.queried_ids[:1], build)
    assert Path(CKPT).read_bytes() == before and unlearn_checkpoint(CKPT, [], build).done


JOB = """
import time
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from pathlib import Path
from tests import helpers as h
from torch_unlearn import Uniform, UnlearningDataModule

def wait(*_):
    if Path("slow").exists():
        Path("slow").write_text("retraining")
        time.sleep(1)

def build(name):
    data = UnlearningDataModule(h.vectors(), subjects=[f"person{n // 2}" for n in range(120)], batch_size=30)
    callbacks = [ModelCheckpoint(f"BUCKET/{name}", save_last=True), LambdaCallback(on_train_batch_end=wait)]
    return h.trainer(name, callbacks=callbacks, sampler=Uniform(1.0)), h.Net(len(name)), data

churn, fraud_ = lambda: build("churn"), lambda: build("fraud_")
"""


def _send_tickets(desk, count, sent):
    os.chdir(f"desk{desk}")
    for number in range(desk, count, 8):
        # One ticket in fifty is of someone in the models.
        name = f"person{2 + number // 50}" if number % 50 == 0 else f"stranger{number}"
        while True:
            try:
                record_request(subjects=[name], reference=f"T-{number}")
                break
            except PendingError:
                break
            except UnlearningError:
                time.sleep(0.1)
        with sent.get_lock():
            sent.value += 1


def _until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_eight_desks_two_retrainings_a_restart_and_a_kill_lose_nothing(new_ledger, new_bucket, postgres):
    count, url, bucket, sent = 1000, new_ledger(), new_bucket(), multiprocessing.Value("i", 0)
    pin(url, more=f'[tool.torch-unlearn.runs]\n"{bucket}/churn" = "job.py:churn"\n"{bucket}/fraud_" = "job.py:fraud_"')
    Path("job.py").write_text(JOB.replace("BUCKET", bucket))
    exec(Path("job.py").read_text(), job := {})
    for name in ("churn", "fraud_"):
        trainer, model, data = job[name]()
        trainer.fit(model, data)
    assert not record_request(subjects=["person0"]).done
    Path("slow").touch()
    jobs = [
        FORK.Process(target=main, args=(["forget", f"{bucket}/{name}/last.ckpt", "--build", f"job.py:{name}"],))
        for name in ("churn", "fraud_")
    ]
    desks = [pin(url, f"desk{n}") or FORK.Process(target=_send_tickets, args=(n, count, sent)) for n in range(8)]
    for process in jobs:
        process.start()
    _until(lambda: len(Opened.anything(".", None).ledger.engine.locked_runs()) == 2 and Path("slow").read_text())
    for process in desks:
        process.start()
    _until(lambda: sent.value > count // 10)
    os.kill(jobs[0].pid, signal.SIGKILL)
    postgres.stop(), postgres.start()
    for process in (*desks, *jobs):
        process.join()
    Path("slow").unlink()

    assert [process.exitcode for process in desks] == [0] * 8 and apply_requests().done
    (found,) = status(".")
    assert {text for one in found["requests"] for text in one["references"]} == {f"T-{n}" for n in range(count)}
    assert all(one["done"] for one in found["requests"]) and {file["state"] for file in found["files"]} == {"clean"}
    erased = {"person0", *(f"person{2 + n}" for n in range(count // 50))}
    for path in h.files_below(bucket):
        subjects = json.loads(bytes(torch.load(h.fetched(path))["torch_unlearn"]["manifest"]["subjects"].tolist()))
        assert set(subjects) == {f"person{n}" for n in range(60)} - erased
    assert verify_checkpoint(f"{bucket}/churn/last.ckpt", job["churn"])


def test_the_recipe_of_a_team_ends_in_a_finished_ticket(postgres, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MODELS", "")
    options = ["--ledger", postgres.new_database(), "--models", f"memory://{tmp_path.name}/digits"]
    monkeypatch.setattr("sys.argv", ["team.py", *options])
    runpy.run_path(str(h.REPO / "recipes/team.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("PENDING", "fresh fit: True", "'TICKET-17': DONE", "1 ticket(s), 0 open"))
