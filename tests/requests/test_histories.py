"""Laws 3 to 5 over random histories of a project. Whom a file holds is read from its tensors, never from a ledger."""

import itertools
import shutil
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import Subset, TensorDataset

from tests import helpers as h
from torch_unlearn import (
    ImageFolder,
    LinearProbe,
    PendingError,
    UnlearningDataModule,
    UnlearningError,
    export_checkpoint,
    reselect_checkpoint,
    unlearn_checkpoint,
)
from torch_unlearn.core.fixed import quantize

COUNT, PEOPLE = 48, 16
PIXELS = np.random.default_rng(0).integers(0, 255, (COUNT, 8), dtype=np.uint8)
FEATURES, LABELS = torch.tensor(PIXELS) / 64, torch.arange(COUNT) % 3
OWNERS = [f"person{example // 3}" for example in range(COUNT)]
ANY = st.integers(0, 999)


class Witness(h.Net):
    """A network whose state says which examples it was trained on."""

    def __init__(self):
        super().__init__()
        self.register_buffer("trained_on", torch.zeros(COUNT, dtype=torch.bool))

    def training_step(self, batch, batch_idx):
        self.trained_on |= (batch[0][:, None] == FEATURES).all(2).any(0)
        return super().training_step(batch, batch_idx)


def to_features(image):
    return torch.tensor(np.asarray(image)[0, :, 0]) / 64


@dataclass(frozen=True)
class Naming:
    """One way to call the same examples. Each number stands for a renaming."""

    as_files: bool
    dataset: int = 0
    classes: int = 0
    files: int = 0
    ids: int = 0
    fold: int | None = None

    def data(self, home):
        order = np.random.default_rng(self.files).permutation(COUNT)
        if self.as_files:
            root = home / f"{self.classes}-{self.files}" / f"photos{self.dataset}"
            paths = {root / f"{LABELS[n]}v{self.classes}" / f"{order[n]}.png": n for n in range(COUNT)}
            for path, example in () if root.exists() else paths.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(PIXELS[[example]]).save(path)
            dataset = ImageFolder(root, transform=to_features)
            examples = [paths[Path(path)] for path, _ in dataset.samples]
        else:
            dataset, examples = TensorDataset(FEATURES[order], LABELS[order]), order.tolist()
            dataset.name = f"rows{self.dataset}"
        kept = [place for place, example in enumerate(examples) if example % 3 != self.fold]
        examples = [examples[place] for place in kept]
        ids = [(example + 7 * self.ids) % COUNT for example in examples] if self.ids else None
        subjects = [OWNERS[example] for example in examples]
        return UnlearningDataModule(Subset(dataset, kept), ids=ids, subjects=subjects, batch_size=8), examples


class Project(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home = Path(tempfile.mkdtemp()).resolve()
        self.project, self.numbers = self.home / "project", itertools.count()
        self.project.mkdir()
        self.erased, self.builds, self.live, self.backups, self.frozen, self.probes = set(), {}, [], [], {}, {}

    def teardown(self):
        """However a history went, it ends with a request that reaches every file."""
        if self.builds:
            self.fit("probe")
            path = self.project / self.backups[-1][0]
            receipt = unlearn_checkpoint(path, subjects=OWNERS[: COUNT // 2], purge=True)
            self.check(receipt, set(range(COUNT // 2)))
            self.originals_and_unrelated_runs_never_change()
        shutil.rmtree(self.home)

    def models(self, *suffixes):
        found = (path for path in self.project.rglob("*") if path.suffix in (suffixes or (".ckpt", ".safetensors")))
        return sorted(path for path in found if "unrelated" not in path.parts)

    def pick(self, number, *suffixes):
        return (paths := self.models(*suffixes))[number % len(paths)]

    def examples_in(self, state):
        if "trained_on" in state:
            return set(state["trained_on"].nonzero().flatten().tolist())
        weights = state["head.weight"].numpy().tobytes()
        if "head.rows" in state:
            is_stored = (state["head.rows"][:, None] == quantize(FEATURES)).all(2).any(0)
            assert is_stored.sum() == len(state["head.rows"])
            self.probes[weights] = set(is_stored.nonzero().flatten().tolist())
        # A probe's export has no rows, but it has the weights of some checkpoint.
        return self.probes[weights]

    def held(self, path):
        return self.examples_in(h.weights(path) if path.suffix == ".ckpt" else load_file(path))

    def build(self, name, kind, naming):
        trainer = h.trainer(self.project / name, 15, max_epochs=1)
        return trainer, Witness() if kind == "network" else LinearProbe(None, 3), naming.data(self.home)[0]

    def run_of(self, path):
        return torch.load(path)["torch_unlearn"]["run"]

    def attempt(self, action):
        """The result of an action, or None after a refusal, which must have changed nothing."""
        before = h.contents(self.project)
        try:
            with warnings.catch_warnings(action="ignore"):
                return action()
        except PendingError:
            raise
        except UnlearningError as error:
            assert h.contents(self.project) == before, error
            return None

    def check(self, receipt, examples):
        if receipt is None:
            return
        self.erased |= examples
        for path in (*self.models(".ckpt"), *self.models(".safetensors")):
            held = self.held(path)
            assert not (receipt.done and held & (examples or self.erased)), (path, receipt)

    @initialize(as_files=st.booleans(), kind=st.sampled_from(["probe", "network"]))
    def start(self, as_files, kind):
        self.naming, self.ledger = Naming(as_files), self.project / "unlearning.sqlite"
        subjects = [index // 3 for index in range(120)]
        root = self.project / "unrelated"
        h.fit(root=root, subjects=subjects, ledger=self.ledger, budget=120)
        self.frozen[root] = h.contents(root)
        self.fit(kind)

    @rule(kind=st.sampled_from(["probe", "network"]))
    def fit(self, kind):
        recipe = f"run{next(self.numbers)}", kind, self.naming
        trainer, model, data = self.build(*recipe)
        trainer.fit(model, data)
        trainer.save_checkpoint(path := self.project / recipe[0] / "model.ckpt")
        assert not self.held(path) & self.erased
        self.builds[self.run_of(path)] = recipe
        self.live.append((model, data))
        self.backups.append((path.relative_to(self.project), path.read_bytes()))

    @rule(
        part=st.sampled_from(["dataset", "classes", "files", "ids", "fold"]),
        to=st.integers(0, 2),
        kind=st.sampled_from(["probe", "probe", "network", None]),
    )
    def rename(self, part, to, kind):
        self.naming = replace(self.naming, **{part: to})
        if kind:
            self.fit(kind)

    @precondition(lambda self: self.live)
    @rule(run=ANY, person=st.integers(0, PEOPLE - 1), purge=st.booleans())
    def forget_live(self, run, person, purge):
        model, data = self.live[run % len(self.live)]
        receipt = self.attempt(lambda: data.unlearn(subjects=[f"person{person}"], purge=purge))
        self.check(receipt, set(range(3 * person, 3 * person + 3)))
        assert receipt is None or not self.examples_in(model.state_dict()) & self.erased

    @precondition(lambda self: self.models(".ckpt"))
    @rule(file=ANY, person=st.integers(0, PEOPLE - 1), dataset=st.sampled_from([None, "own", "own", "present"]))
    def forget_from_file(self, file, person, dataset):
        name, kind, naming = self.builds[self.run_of(path := self.pick(file, ".ckpt"))]
        build = dataset and (lambda: self.build(name, kind, naming if dataset == "own" else self.naming))
        receipt = self.attempt(lambda: unlearn_checkpoint(path, build=build, subjects=[f"person{person}"]))
        self.check(receipt, set(range(3 * person, 3 * person + 3)))

    @precondition(lambda self: self.models(".ckpt"))
    @rule(file=ANY, index=st.integers(0, 31))
    def forget_one_example(self, file, index):
        recipe = self.builds[self.run_of(path := self.pick(file, ".ckpt"))]
        receipt = self.attempt(lambda: unlearn_checkpoint(path, [index], lambda: self.build(*recipe)))
        self.check(receipt, {recipe[2].data(self.home)[1][index]})

    @precondition(lambda self: self.models(".ckpt"))
    @rule(file=ANY)
    def finish(self, file):
        recipe = self.builds[self.run_of(path := self.pick(file, ".ckpt"))]
        self.check(self.attempt(lambda: unlearn_checkpoint(path, [], lambda: self.build(*recipe), purge=True)), set())

    @precondition(lambda self: self.models(".ckpt"))
    @rule(file=ANY)
    def reselect(self, file):
        run = self.run_of(path := self.pick(file, ".ckpt"))
        name, kind, naming = self.builds[run]
        # A renamed class would be a fourth one, for which the model has no output.
        recipe = name, kind, replace(self.naming, classes=naming.classes)
        if self.attempt(lambda: reselect_checkpoint(path, lambda: self.build(*recipe))) is not None:
            self.builds[run] = recipe
            assert not self.held(path) & self.erased

    @precondition(lambda self: self.models(".ckpt"))
    @rule(file=ANY)
    def export(self, file):
        path, output = self.pick(file, ".ckpt"), self.project / f"served{next(self.numbers)}.safetensors"
        held = self.held(path)
        if self.attempt(lambda: export_checkpoint(path, output)):
            assert self.held(output) == held and not held & self.erased
            self.backups.append((output.relative_to(self.project), output.read_bytes()))

    @precondition(lambda self: self.models())
    @rule(file=ANY, action=st.sampled_from([shutil.move, shutil.copy]), keep_name=st.booleans())
    def move_or_copy_a_file(self, file, action, keep_name):
        path, folder = self.pick(file), self.project / f"kept{next(self.numbers)}"
        folder.mkdir()
        action(path, folder / (path.name if keep_name else f"other{path.suffix}"))

    @rule(file=ANY)
    def restore_a_file(self, file):
        path, content = self.backups[file % len(self.backups)]
        (self.project / path).write_bytes(content)

    @rule(action=st.sampled_from([shutil.move, shutil.copytree]))
    def move_or_copy_the_project(self, action):
        old, self.project = self.project, self.home / f"project{next(self.numbers)}"
        del self.frozen[old / "unrelated"]
        action(old, self.project)
        self.frozen |= {folder: h.contents(folder) for folder in (old, self.project / "unrelated")}
        self.live = []

    @invariant()
    def originals_and_unrelated_runs_never_change(self):
        assert all(h.contents(folder) == content for folder, content in self.frozen.items())


TestProject = Project.TestCase
TestProject.settings = settings(
    max_examples=9,
    stateful_step_count=12,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
