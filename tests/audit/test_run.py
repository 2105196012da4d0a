import gc
import io
import json
import re
import shutil
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import SimpleProfiler
from markupsafe import escape
from torch import nn
from torch.utils.data import Dataset, Subset

from torch_unlearn import (
    BBQ,
    GeneralBBQ,
    LinearProbe,
    SelectiveSampling,
    UnlearningDataModule,
    UnlearningError,
    audit_checkpoint,
)
from torch_unlearn.audit.conclusion import conclude
from torch_unlearn.audit.page import render
from torch_unlearn.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore")
HOSTILE = ['</td><script>alert("x")</script>', '"><img src=x onerror=alert(1)>', "&amp; {0} \udcff"]
QUICK = {"references": 4, "rounds": 1}


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """Every retraining collects garbage, which is slow while the collector has to walk all imported modules."""
    gc.freeze()
    yield
    gc.unfreeze()


class Blobs(Dataset):
    """Notes every read of an index in `erased`, and raises."""

    def __init__(self, count, seed=0, classes=3, names=None):
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.arange(count) % classes
        centres = torch.randn(classes, 12, generator=torch.Generator().manual_seed(9))
        self.features = 0.6 * centres[self.labels] + torch.randn(count, 12, generator=generator)
        self.names, self.erased, self.violations = names, set(), []

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if index in self.erased:
            self.violations.append(index)
            raise AssertionError(f"Example {index} was erased.")
        label = int(self.labels[index])
        return self.features[index], self.names[label] if self.names else label


class Network(L.LightningModule):
    def __init__(self, outputs=3):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, outputs))

    def forward(self, inputs):
        return self.layers(inputs)

    def loss(self, batch):
        scores = self.layers(batch[0])
        return nn.functional.cross_entropy(nn.functional.pad(scores, (int(scores.shape[1] == 1), 0)), batch[1])

    def training_step(self, batch, _):
        return self.loss(batch)

    def validation_step(self, batch, _):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def train(folder, dataset, model=lambda: LinearProbe(None, 3), extras=dict, erase=True, **options):
    """A finished run that has erased two core examples and a never-used one."""

    def build(sampler=None, epochs=2):
        settings = {"logger": False, "callbacks": []} | extras()
        settings["callbacks"].append(SelectiveSampling(sampler or GeneralBBQ(0.3)))
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = L.Trainer(default_root_dir=folder, max_epochs=epochs, accelerator="cpu", **settings, **quiet)
        return trainer, model(), UnlearningDataModule(dataset, **options)

    torch.manual_seed(0)
    trainer, module, data = built = build()
    trainer.fit(module, data)
    trainer.save_checkpoint(folder / "model.ckpt")
    if erase:
        erased = [*data.queried_indices[:2], min(set(range(len(dataset))) - set(data.queried_indices))]
        data.unlearn(erased)
        dataset.erased = set(erased)
    return SimpleNamespace(path=folder / "model.ckpt", folder=folder, build=build, built=built, dataset=dataset)


def contents(folder):
    """The files but the ledger, which notes an audit that has names in it."""
    paths = [path for path in folder.rglob("*") if path.suffix != ".sqlite"]
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def audited(run, folder):
    """Audit a run, and note what happened to its folder, the temporary folder and the random state."""
    (scratch := folder / "scratch").mkdir()
    run.files, random = contents(run.folder), torch.get_rng_state()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(scratch))
        patch.chdir(scratch)
        run.report = audit_checkpoint(run.path, run.build, folder / "audit.html", **QUICK)
    run.files_after, run.random_kept = contents(run.folder), torch.equal(random, torch.get_rng_state())
    run.output, run.page = folder, (folder / "audit.html").read_text(encoding="utf-8")
    return run


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    ids, test = [f"patient-{number}" for number in range(400)], Blobs(90, 1, names=HOSTILE)
    folder, dataset = tmp_path_factory.mktemp("probe"), Blobs(400, names=HOSTILE)
    run = train(folder, dataset, ids=ids, name=HOSTILE[0], val_dataset=Blobs(30, 2, names=HOSTILE), test_dataset=test)
    return audited(run, tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")

    def extras():
        saver = ModelCheckpoint(monitor="val_loss", save_last="link")
        return {"logger": CSVLogger(folder), "callbacks": [saver]}

    run = train(folder, Blobs(150), Network, extras, val_dataset=Blobs(60, 1))
    return audited(run, tmp_path_factory.mktemp("report"))


@pytest.fixture(params=["probe", "network"])
def run(request):
    return request.getfixturevalue(request.param)


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data)


def test_the_audit_writes_its_two_files_and_changes_nothing_else(run):
    assert run.files_after == run.files
    assert sorted(path.name for path in run.output.rglob("*")) == ["audit.html", "audit.json", "scratch"]
    assert run.random_kept


def test_no_erased_example_is_read(run):
    assert run.dataset.violations == []
    assert run.report["run"]["surviving"] == len(run.dataset) - 3


def test_the_json_is_the_returned_report(run):
    assert json.loads((run.output / "audit.json").read_text()) == run.report


def test_the_report_describes_the_real_model(run):
    _, model, data = run.built
    assert run.report["verification"] == {"result": True, "reason": None}
    core = run.dataset.labels[data.queried_indices]
    number = {name: place for place, name in enumerate(HOSTILE)}
    for entry in run.report["classes"]:
        assert entry["core"] == int((core == number.get(entry["name"], entry["number"])).sum())
    test = data.test_dataset or data.val_dataset
    guesses = [
        number.get(run.report["classes"][guess]["name"], guess) for guess in model.eval()(test.features).argmax(1)
    ]
    accuracy = float((torch.tensor(guesses) == test.labels).double().mean())
    assert run.report["accuracy"]["random"]["core"][0]["overall"] == pytest.approx(accuracy)


def test_the_page_says_how_accuracy_was_measured(probe, network):
    assert "on the test set" in probe.page and "real retraining" not in probe.page
    assert "on the validation set" in network.page and "real retraining" in network.page
    assert len(network.report["accuracy"]["deletions"]) < len(probe.report["accuracy"]["deletions"])


def test_names_stay_text_and_the_page_loads_nothing(probe):
    page = Parsed(probe.page)
    assert page.tags.isdisjoint({"script", "img", "image", "link", "iframe", "a"})
    assert not any(name.startswith("on") or name in ("src", "href", "style") for name in page.attributes)
    assert "url(" not in probe.page and "@import" not in probe.page
    assert {*HOSTILE[:2], "&amp; {0} \\udcff"} <= set(page.texts)


def test_the_report_names_no_example_and_admits_what_it_cannot_estimate(probe):
    assert "patient-" not in probe.page + json.dumps(probe.report)
    assert probe.report["membership"]["erased"]["after"]["tpr_at_0.1%"] is None
    assert "too few examples" in probe.page


def test_a_real_erasure_leaves_a_trace_that_reselecting_removes(tmp_path):
    run = train(tmp_path, Blobs(200), erase=False)
    data = run.built[2]

    def differs():
        return audit_checkpoint(run.path, run.build, tmp_path / "a.html", **QUICK)["trace"]["checkpoint"]["differs"]

    data.unlearn(sorted(set(range(200)) - set(data.queried_indices))[:30])
    assert not differs()
    data.unlearn(data.queried_indices[:1])
    assert differs()
    data.reselect()
    assert not differs()


def test_a_test_set_that_overlaps_the_training_set_is_not_read(tmp_path):
    dataset = Blobs(100)
    run = train(tmp_path, dataset, test_dataset=Subset(dataset, range(100)))
    audit_checkpoint(run.path, run.build, tmp_path / "a.html", **QUICK)
    assert dataset.violations == []
    assert "on the held-out part of the surviving data" in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_other_weights_fail_verification_and_the_page_leads_with_that(probe, tmp_path):
    checkpoint = torch.load(probe.path, weights_only=True)
    checkpoint["state_dict"]["head.weight"] += 1
    torch.save(checkpoint, tmp_path / "other.ckpt")
    report = audit_checkpoint(tmp_path / "other.ckpt", probe.build, tmp_path / "a.html", **QUICK)
    assert report["verification"]["result"] is False
    assert "<h1>This model failed verification." in (tmp_path / "a.html").read_text(encoding="utf-8")
    assert report["membership"] == probe.report["membership"]


def test_other_conditions_cannot_be_compared_and_one_logit_serves_two_classes(tmp_path):
    def extras():
        return {"profiler": SimpleProfiler(tmp_path / "run", "profile")}

    run = train(tmp_path / "run", Blobs(60, classes=2), lambda: Network(1), extras, erase=False)
    before = contents(run.folder)
    report = audit_checkpoint(run.path, lambda: run.build(epochs=1), tmp_path / "a.html", **QUICK)
    assert report["verification"]["result"] == "cannot compare"
    assert "max_epochs was 2 and is 1" in (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "too few erased examples to test" in report["conclusion"]["headline"]
    assert contents(run.folder) == before


def test_a_core_that_was_wholly_erased_can_be_audited(tmp_path):
    run = train(tmp_path, Blobs(60), erase=False, test_dataset=Blobs(30, 1))
    run.built[2].unlearn(run.built[2].queried_indices)
    report = audit_checkpoint(run.path, run.build, tmp_path / "a.html", **QUICK)
    assert report["run"]["core"] == 0
    assert "reselecting is due" in report["conclusion"]["findings"]["accuracy"]["text"]


def test_a_model_without_class_scores_is_refused(tmp_path):
    class Mute(Network):
        forward = L.LightningModule.forward

    run = train(tmp_path, Blobs(60), Mute, erase=False)
    with pytest.raises(UnlearningError, match=r"Mute\.forward"):
        audit_checkpoint(run.path, run.build, tmp_path / "a.html", **QUICK)


def test_a_stale_checkpoint_and_one_without_its_ledger_are_refused(tmp_path):
    run = train(tmp_path / "run", Blobs(60), erase=False)
    backup = Path(run.path).read_bytes()
    run.built[2].unlearn(run.built[2].queried_indices[:1])
    (tmp_path / "copy.ckpt").write_bytes(backup)
    with pytest.raises(UnlearningError, match="still holds 1 erased"):
        audit_checkpoint(tmp_path / "copy.ckpt", run.build, tmp_path / "a.html")
    shutil.rmtree(run.folder)
    for path in tmp_path.glob("unlearning.sqlite*"):
        path.unlink()
    with pytest.raises(UnlearningError, match="erased people could come back"):
        audit_checkpoint(tmp_path / "copy.ckpt", run.build, tmp_path / "a.html")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["copy.ckpt"]


def test_mistaken_arguments_are_refused(probe, tmp_path):
    mistakes = {
        "references must be": {"references": 3},
        "rounds must be": {"rounds": 0},
        "Name a .html file": {"output": probe.path},
        "There is no folder": {"output": tmp_path / "missing" / "a.html"},
        "already in use": {"build": lambda: probe.built},
        "the run's sampler": {"build": lambda: probe.build(BBQ())},
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UnlearningError, match=message):
            audit_checkpoint(probe.path, **{"build": probe.build, "output": tmp_path / "a.html"} | mistake)
    assert contents(probe.folder) == probe.files and not any(contents(tmp_path).values())


def test_a_strong_signal_and_a_pending_request_are_alerts(probe):
    report = json.loads(json.dumps(probe.report))
    report["evidence"]["requests"][0]["done"] = None
    report["membership"]["erased"]["after"] |= {"auc": {"value": 0.8, "low": 0.7, "high": 0.9}, "above_chance": True}
    conclusion = conclude(report)
    assert conclusion["headline"].startswith("Pending requests: 1. In simulation, erased examples left a strong")
    assert render(report | {"conclusion": conclusion}).count('class="badge alert">Alert') == 2


def test_a_hundred_classes_fold_away_and_the_command_runs(tmp_path, monkeypatch, capsys):
    run = train(tmp_path, Blobs(400, classes=100), lambda: LinearProbe(None, 100), erase=False)
    monkeypatch.setattr("torch_unlearn.checkpoint.builders.from_function", lambda name: run.build)
    arguments = ["--build", "run.py:build", "--output", str(tmp_path / "a.html"), "--references", "4", "--json"]
    capsys.readouterr()
    assert main(["audit", str(run.path), *arguments]) == 0
    assert len(json.loads(capsys.readouterr().out)["classes"]) == 100
    shown, folded = (tmp_path / "a.html").read_text(encoding="utf-8").split("<details>")
    assert [len(re.findall(r"class \d+", part)) for part in (shown, folded)] == [12, 88]


def test_the_report_opens_with_the_requests_and_the_files(run):
    evidence = run.report["evidence"]
    assert datetime.fromisoformat(evidence["requests"][0]["done"]) <= datetime.fromisoformat(evidence["date"])
    assert datetime.fromisoformat(evidence["date"]).tzinfo == UTC
    expected = {"request": 1, "action": "forget", "reference": None, "removed": 2, "unused": 1, "subjects": 0}
    assert [{field: request[field] for field in expected} for request in evidence["requests"]] == [expected]
    assert {file["path"]: file["state"] for file in evidence["files"]}[str(run.path)] == "clean"
    opening = run.page[: run.page.index("<h2>Findings")]
    assert all(text in opening for text in (evidence["date"], "removed 2", str(run.path)))


def test_a_file_that_has_gone_reaches_the_headline(tmp_path):
    run = train(tmp_path, Blobs(60), erase=False)
    run.built[0].save_checkpoint(tmp_path / "moved.ckpt")
    (tmp_path / "moved.ckpt").unlink()
    report = audit_checkpoint(run.path, run.build, tmp_path / "a.html", **QUICK)
    assert "Files that could not be checked: 1." in report["conclusion"]["headline"]
    assert "The ledger has no request" in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_thousands_of_requests_fold_away_but_a_pending_one_and_a_stale_file_show(probe):
    first = probe.report["evidence"]["requests"][0]
    requests = [first | {"request": number, "references": [f"T-{number}"]} for number in range(1, 5001)]
    requests[7] |= {"done": None, "references": [HOSTILE[0]]}
    files = [{"path": f"{number}.ckpt", "state": "clean"} for number in range(50)]
    files += [{"path": HOSTILE[1], "state": "stale"}]
    page = render(probe.report | {"evidence": {"date": "today", "requests": requests, "files": files}})
    shown = Parsed(re.sub(r"<details>.*?</details>", "", page, flags=re.DOTALL))
    assert [text for text in shown.texts if text.startswith("T-")] == ["T-5000", "T-4999", "T-4998", "T-4997"]
    assert {"pending", "stale", *HOSTILE[:2]} <= set(shown.texts) and shown.tags.isdisjoint({"script", "img"})
    assert "5,000 in all" in page and "the JSON file has all" in page and len(page) < 200_000


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """A run on 100 people with four examples each, which has erased two of them."""
    dataset, ids = Blobs(400, names=[f"<b>kind's {number}" for number in range(3)]), [f"scan-{n}" for n in range(400)]
    subjects = [f"patient-{number % 100}" for number in range(400)]
    run = train(tmp_path_factory.mktemp("people"), dataset, erase=False, ids=ids, subjects=subjects)
    run.built[2].unlearn(subjects=["patient-0", "patient-1"])
    dataset.erased = {number for number in range(400) if number % 100 < 2}
    return audited(run, tmp_path_factory.mktemp("report"))


def test_a_run_with_subjects_is_audited_by_person_and_names_nobody(people):
    report, in_core = people.report, {index % 100 for index in people.built[2].queried_indices}
    assert (report["run"]["subjects"], report["run"]["core_subjects"]) == (98, len(in_core))
    played = [report["membership"][group]["before"] for group in ("core", "erased", "never_used")]
    assert 49 < sum(result["members"] + result["non_members"] for result in played) <= 98
    assert report["accuracy"]["deletions"][-1] < 98 and "people deleted from the dataset" in people.page
    assert people.dataset.violations == []
    assert not re.search("patient-|scan-", people.page + json.dumps(report))


def test_class_names_stand_in_one_place_in_files_that_say_what_they_are(people):
    page, report = people.page, json.loads((people.output / "audit.json").read_text())
    assert report["generator"] == "torch_unlearn" and '<meta name="generator" content="torch_unlearn">' in page
    for entry in report["classes"]:
        marked = f'<span class="name">{escape(entry.pop("name"))}</span>'
        assert page.count(marked) == 1
        page = page.replace(marked, "")
    assert "kind" not in page + json.dumps(report) and 'class="name"' not in page


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("model", [lambda: LinearProbe(None, 3), Network], ids=["probe", "network"])
def test_a_run_with_very_few_people_is_audited_and_claims_nothing(tmp_path, model, count):
    run = train(tmp_path, Blobs(60), model, erase=False, subjects=[number % count for number in range(60)])
    report = audit_checkpoint(run.path, run.build, tmp_path / "a.html", **QUICK)
    assert "too few erased people" in report["conclusion"]["headline"]


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_progress_shows_on_a_terminal_unless_it_is_turned_off(people, tmp_path, monkeypatch, terminal, progress):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    report = audit_checkpoint(people.path, people.build, tmp_path / "a.html", progress=progress, **QUICK)
    bars = set(re.findall(r"\r([A-Z][a-z ]+):", stream.getvalue()))
    expected = {"Embedding", "Accuracy curves", "Membership attack", "Trace of selection"}
    assert bars == (expected if terminal and progress else set())
    assert report["membership"] == people.report["membership"]


KILLED = """
import gc, os, runpy, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
tests, folder = runpy.run_path(sys.argv[1]), Path(sys.argv[2])
gc.freeze()
run = tests["train"](folder / "run", tests["Blobs"](60), tests["Network"], erase=False)
before, ends = tests["contents"](folder), iter(range(3))

def die(self):
    if next(ends, None) is None:
        # Another thread sees the files as they are.
        os._exit(7 if ThreadPoolExecutor().submit(tests["contents"], folder).result() == before else 8)

tests["Network"].on_train_end = die
tests["audit_checkpoint"](run.path, run.build, folder / "a.html")
"""


def test_a_killed_audit_leaves_no_file(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    done = subprocess.run([sys.executable, "-c", KILLED, __file__, str(tmp_path)], cwd=tmp_path, capture_output=True)
    assert done.returncode == 7, done.stderr
    assert not [path for path in (tmp_path / "scratch").rglob("*") if path.is_file()]
