"""Evidence for one person, a week's file of requests, and names in the files that are not models."""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml
from torch.utils.data import Subset

from tests import helpers as h
from torch_unlearn import (
    LinearProbe,
    UnlearningDataModule,
    UnlearningError,
    audit_checkpoint,
    erasure_status,
    export_checkpoint,
    unlearn_checkpoint,
)

CKPT, BARE = "run/model.ckpt", {"enable_checkpointing": False}
OWNERS = [f"person{index // 2}" for index in range(120)]
NAMES = {"ids": h.names(), "subjects": OWNERS}
pytestmark = pytest.mark.filterwarnings("ignore:The request is pending")


def people(data):
    """Those in the core, and the others."""
    return data.queried_subjects, sorted(set(OWNERS) - set(data.queried_subjects))


def fates(evidence):
    return {Path(file["path"]).name: file["became"] for file in evidence["files"]}


def file_names(paths):
    return sorted(Path(path).name for path in paths)


def test_each_state_of_a_person(run):
    data = h.saved(options=BARE, **NAMES)[2]
    export_checkpoint(CKPT, "run/served.safetensors")
    (erased, readmitted, used, *_), (unused, *_) = people(data)
    start = datetime.now(UTC).replace(microsecond=0)
    receipt = data.unlearn(subjects=[erased, readmitted, unused], reference="TICKET-17")
    data.readmit(subjects=readmitted)
    names = [erased, unused, readmitted, used, "stranger"]
    found = run("status", "run", "--subjects", *names, "--json")
    for place in (CKPT, "run/served.safetensors"):
        assert [one | {"search": found[0]["search"]} for one in erasure_status(place, subjects=names)] == found
    assert [one["state"] for one in found] == ["erased", "erased", "readmitted", "in use", "unknown"]
    assert [[entry["action"] for entry in one["requests"]] for one in found[1:]] == [
        ["forget"],
        ["forget", "readmit"],
        [],
        [],
    ]
    (request,) = found[0]["requests"]
    assert (request["request"], request["time"], request["reference"]) == (receipt.request, receipt.time, "TICKET-17")
    assert start <= datetime.fromisoformat(request["time"]) <= datetime.fromisoformat(request["done"])
    assert fates(found[0]) == {"model.ckpt": "replaced", "served.safetensors": "replaced"} and not fates(found[1])
    assert [file_names(one["held_by"]) for one in found] == [[], [], [], ["model.ckpt", "served.safetensors"], []]
    text = run("status", CKPT, "--subjects", erased)
    assert all(part in text for part in ("ERASED", "#1", receipt.time, "TICKET-17", "served.safetensors: replaced"))


def test_what_became_of_each_file(run):
    trainer, _, data = h.saved(h.Net(), "run/network.ckpt", budget=120, **NAMES)
    best = Path(trainer.checkpoint_callback.best_model_path).name
    h.saved(options=BARE, budget=120, **NAMES)
    export_checkpoint(CKPT, "run/mailed.safetensors").unlink()
    gone = [f"person{number}" for number in range(9)]
    unlearn_checkpoint(CKPT, subjects=gone)
    (found,) = run("status", "run", "--subjects", "person0", "--json", code=3)
    expected = {"model.ckpt": "replaced", "mailed.safetensors": "missing"}
    assert fates(found) == expected | {"network.ckpt": "pending", best: "pending"}
    assert (found["state"], found["requests"][0]["done"]) == ("pending", None)
    assert file_names(found["held_by"]) == [best, "network.ckpt"]
    data.unlearn([])
    (found,) = erasure_status("run", subjects="person0")
    assert found["state"] == "erased" and fates(found) == expected | {"network.ckpt": "replaced", best: "deleted"}


def test_a_restored_file_makes_an_erased_person_pending_again():
    data = h.saved(options=BARE, budget=120, **NAMES)[2]
    backup = Path(CKPT).read_bytes()
    data.unlearn(subjects="person0")
    Path("run/backup.ckpt").write_bytes(backup)
    (found,) = erasure_status("run", subjects="person0")
    assert found["state"] == "pending" and file_names(found["held_by"]) == ["backup.ckpt"]
    data.unlearn([])
    (found,) = erasure_status("run", subjects="person0")
    assert found["state"] == "erased" and fates(found) == {"model.ckpt": "replaced", "backup.ckpt": "replaced"}


def test_a_pending_file_that_is_moved_is_not_said_to_be_deleted():
    h.saved(h.Net(), "run/network.ckpt", options=BARE, budget=120, **NAMES)
    h.saved(options=BARE, budget=120, **NAMES)
    unlearn_checkpoint(CKPT, subjects="person0")
    shutil.move("run/network.ckpt", "run/kept.ckpt")
    unlearn_checkpoint(CKPT)
    (found,) = erasure_status("run", subjects="person0")
    assert found["state"] == "pending" and fates(found) == {"model.ckpt": "replaced", "kept.ckpt": "pending"}


@pytest.mark.parametrize("is_live", [True, False])
def test_an_id_is_traced_to_its_owners_request_from_any_later_run(is_live):
    data = h.saved(**NAMES)[2]
    person = people(data)[1][0]
    id_, request = h.names()[OWNERS.index(person)], {"subjects": person, "reference": "T-1"}
    data.unlearn(**request) if is_live else unlearn_checkpoint(CKPT, **request)
    h.saved(path="run/renamed.ckpt", name="renamed", **NAMES)
    for place in ("run", CKPT, "run/renamed.ckpt"):
        for found in erasure_status(place, ids=id_, subjects=person):
            assert found["state"] == "erased" and [entry["reference"] for entry in found["requests"]] == ["T-1"]


def test_a_person_is_known_to_a_run_that_began_after_their_records_were_deleted():
    h.saved(**NAMES)[2].unlearn(subjects="person0")
    h.saved(path="run/new.ckpt", dataset=Subset(h.vectors(), range(2, 120)), subjects=OWNERS[2:], name="new")
    assert erasure_status("run/new.ckpt", subjects="person0")[0]["state"] == "erased"


def test_a_number_that_is_erased_from_one_dataset_and_used_by_another_is_not_pending():
    h.saved(name="first", budget=120)[2].unlearn([7])
    h.saved(path="run/other.ckpt", dataset=h.vectors(seed=1), name="second", budget=120, options=BARE)
    assert [erasure_status(path, ids=7)[0]["state"] for path in (CKPT, "run/other.ckpt")] == ["erased", "in use"]
    (found,) = erasure_status("run", ids=7)
    assert (found["state"], len(found["requests"]), file_names(found["held_by"])) == ("in use", 1, ["other.ckpt"])


def test_a_weeks_file_gives_each_name_its_outcome_and_reference(run):
    data = h.saved(**NAMES)[2]
    (used, *_), (unused, *_) = people(data)
    Path("job.py").write_text(
        "from tests.helpers import *\n"
        f"def build(): return trainer(), LinearProbe(None, 3), UnlearningDataModule(vectors(), **{NAMES})\n"
    )
    command = "forget", CKPT, "--build", "job.py:build", "--file", "week.csv", "--reference", "WEEK-9", "--json"
    Path("week.csv").write_text(f"subject,reference\n{used},T-1\n{unused},T-2\nnewcomer,\n")
    receipt = run(*command)
    assert receipt["done"] and [(one["name"], one["outcome"], one["reference"]) for one in receipt["outcomes"]] == [
        (used, "removed", "T-1"),
        (unused, "in no model", "T-2"),
        ("newcomer", "not in the dataset", "WEEK-9"),
    ]
    found = erasure_status("run", subjects=[used, unused, "newcomer"])
    assert [one["requests"][0]["reference"] for one in found] == ["T-1", "T-2", "WEEK-9"]
    ledger = Path("run/unlearning.sqlite").read_bytes()
    assert not any(name in ledger for name in (b"person", b"newcomer", b"img_"))


@pytest.mark.parametrize("reference", ["mail from Person1", {"person1": "T-1", "person2": "with person1"}])
def test_a_reference_that_holds_a_name_is_refused(reference):
    h.saved(**NAMES)
    with pytest.raises(UnlearningError, match="in clear"):
        unlearn_checkpoint(CKPT, subjects=["person1", "person2"], reference=reference)


@pytest.mark.parametrize("purge", [False, True])
def test_a_dry_run_gives_the_real_receipt(run, purge):
    h.saved(h.Net(), "run/network.ckpt", budget=120, **NAMES)
    data = h.saved(**NAMES)[2]
    export_checkpoint(CKPT, "run/served.safetensors")
    export_checkpoint(CKPT, "run/mailed.safetensors").unlink()
    shutil.copy(CKPT, "run/copy.ckpt")
    request = ["forget", CKPT, "--subjects", people(data)[0][0], "stranger", "--json", *["--purge"] * purge]
    before = h.contents()
    planned = run(*request, "--dry-run")
    assert h.contents() == before and planned.pop("dry_run") and not planned["done"]
    real = run(*request, code=0 if purge else 3)
    assert planned | {name: real[name] for name in ("request", "time", "done")} == real
    assert (len(real["replaced"]), len(real["skipped"]), len(real["deleted" if purge else "pending"])) == (4, 1, 2)


def test_someone_in_no_model_is_erased_and_looked_up_without_torch():
    network = h.saved(h.Net(), "run/network.ckpt", **NAMES)[2]
    probe = h.saved(**NAMES)[2]
    export_checkpoint(CKPT, "run/served.safetensors")
    first, second, *_ = sorted(set(people(network)[1]) & set(people(probe)[1]))
    Path("week.csv").write_text(f"subject,ticket\n{second},T-2\n")
    script = f"""
import sys
from torch_unlearn.cli.main import main
assert main(["forget", "{CKPT}", "--subjects", "{first}"]) == 0
assert main(["forget", "run/network.ckpt", "--file", "week.csv", "--json"]) == 0
assert main(["status", "run"]) == main(["status", "{CKPT}", "--subjects", "{first}", "{second}"]) == 0
assert "torch" not in sys.modules
"""
    assert h.python("-c", script).stdout.count("ERASED") == 2


@pytest.mark.parametrize("form", ["list", "list and ids", "mapping", "mapping and ids"])
def test_a_saved_config_loses_the_name_and_keeps_working(run, form):
    h.photos("photos")
    paths = [f"{name}/{index}.png" for name in ("cat", "dog", "eel") for index in range(8)]
    owners = [("ann.smith", "bob.jones", "cy")[min(index // 3, 2)] for index in range(24)]
    ids = [f"{owner}-{index}" for index, owner in enumerate(owners)] if "ids" in form else None
    subjects = owners if "list" in form else dict(zip(ids or paths, owners, strict=True))
    dataset = {"class_path": "torch_unlearn.ImageFolder", "init_args": {"root": "photos"}}
    sampler = {"class_path": "torch_unlearn.Uniform", "init_args": {"budget": 24}}
    select = {"class_path": "torch_unlearn.SelectiveSampling", "init_args": {"sampler": sampler}}
    config = {
        "model": {"class_path": "torch_unlearn.LinearProbe"},
        "data": {"train_dataset": dataset, "ids": ids, "subjects": subjects},
        "trainer": h.QUIET | {"default_root_dir": "run", "max_epochs": 1, "callbacks": [select]},
    }
    Path("mine.yaml").write_text(yaml.safe_dump(config))
    saved = Path(run("fit", "--config", "mine.yaml", "--json")["config"])
    assert saved.stat().st_mode & 0o777 == 0o600
    planned = run("forget", CKPT, "--subjects", "ann.smith", "--dry-run", "--json")
    assert planned["redacted"] == run("forget", CKPT, "--subjects", "ann.smith", "--json")["redacted"]
    assert planned["redacted"] == [str(saved.absolute())] and h.holders(b"ann.smith") == [Path("mine.yaml")]
    assert len(run("forget", CKPT, "--config", saved, "--subjects", "bob.jones", "--json")["removed"]) == 3
    run("reselect", CKPT, "--config", saved)
    assert len(LinearProbe.load_from_checkpoint(CKPT).head.queried_ids) == 18 and not h.holders(b"bob.jones", "run")
    assert run("fit", "--config", saved, "--trainer.default_root_dir=again", "--json")["core"] == 18
    run("fit", "--config", "mine.yaml", "--trainer.default_root_dir=later")
    assert h.holders(b"ann.smith") == [Path("mine.yaml")]


def test_an_audit_loses_the_name_of_a_class_that_is_a_person_and_overwrites_no_foreign_file():
    inputs, labels = h.blobs()
    names = [("Ann Smith", "Bob", "Cy")[label] for label in labels]

    def build():
        data = UnlearningDataModule(list(zip(inputs, names, strict=True)), subjects=names)
        return h.trainer(), LinearProbe(), data

    trainer, model, data = build()
    trainer.fit(model, data)
    trainer.save_checkpoint(CKPT)
    Path("results.json").write_text("{}")
    with pytest.raises(UnlearningError, match="would be lost"):
        audit_checkpoint(CKPT, build, "results.html")
    audit_checkpoint(CKPT, build, references=4, rounds=1)
    assert file_names(unlearn_checkpoint(CKPT, subjects="Ann Smith").redacted) == ["audit.html", "audit.json"]
    assert not h.holders(b"Ann Smith") and Path("results.json").read_text() == "{}"
    assert [entry["name"] for entry in json.loads(Path("audit.json").read_text())["classes"]] == [None, "Bob", "Cy"]


def test_the_evidence_for_a_name_that_was_never_found_says_so():
    _, _, data = h.saved(subjects=[f"u{index // 6}" for index in range(120)])
    data.unlearn(subjects=["u1O", "u10"])
    found = erasure_status("run", subjects=["u1O", "u10"])
    assert [(one["state"], one["unverified"]) for one in found] == [("erased", True), ("erased", False)]
