"""Laws 3 to 6 over random histories of a project. Whom a file holds is read from its tensors, never from a ledger."""

import itertools
import json
import os
import re
import shutil
import sys
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from lightning.pytorch.callbacks import EarlyStopping
from PIL import Image
from safetensors.torch import load
from torch.utils.data import Subset, TensorDataset

from tests import helpers as h
from tests.crashes import FORK
from torch_unlearn import (
    GeneralBBQ,
    ImageFolder,
    LinearProbe,
    PendingError,
    Uniform,
    UnlearningDataModule,
    UnlearningError,
    export_checkpoint,
    extend_checkpoint,
    reselect_checkpoint,
    unlearn_checkpoint,
)
from torch_unlearn.cli.main import main
from torch_unlearn.core.fixed import quantize
from torch_unlearn.places import as_path

# Three tables and a validation set of the same people. Each table has a first week, and a second to be extended with.
PEOPLE, WEEK, SIZE = 12, 36, 48
FIRST, SECOND, COARSE, VALIDATION = range(0, 4 * SIZE, SIZE)
COUNT = VALIDATION + PEOPLE + 1
PIXELS = np.random.default_rng(0).integers(0, 255, (COUNT, 8), dtype=np.uint8)
# That table has only five different rows.
PIXELS[COARSE:VALIDATION] = PIXELS[COARSE + np.arange(SIZE) % 5]
FEATURES, LABELS = torch.tensor(PIXELS) / 64, torch.arange(COUNT) % 3
# Subjects are numbers. Nobody ever erases the owner of the last validation example.
OWNERS = [1000 + example // 3 % PEOPLE for example in range(VALIDATION)] + list(range(1000, 1001 + PEOPLE))
ANY, PERSON = st.integers(0, 999), st.integers(1000, 999 + PEOPLE)
# The builds that a project's job.py gives to `apply`.
JOBS = {}


def examples_of(*people):
    return {example for example, owner in enumerate(OWNERS) if owner in people}


class Witness(h.Net):
    """A network whose state says which examples have trained or steered it. A coarse row brings its own number."""

    def __init__(self):
        super().__init__()
        self.register_buffer("trained_on", torch.zeros(COUNT, dtype=torch.bool))

    def note(self, batch):
        self.trained_on[batch[2] if len(batch) > 2 else (batch[0][:, None] == FEATURES).all(2).any(0)] = True

    def training_step(self, batch, batch_idx):
        self.note(batch)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.note(batch)
        super().validation_step(batch, batch_idx)


def to_features(image):
    return torch.tensor(np.asarray(image)[0, :, 0]) / 64


@dataclass(frozen=True)
class Naming:
    """One table, and one way to call its examples. Each number stands for a renaming."""

    as_files: bool
    table: int = FIRST
    dataset: int = 0
    classes: int = 0
    files: int = 0
    ids: int = 0
    fold: int | None = None
    size: int = WEEK

    def rows(self, home):
        """The dataset, its ids and the example at each index."""
        if self.table == COARSE:
            examples = [COARSE + n for n in range(self.size) if n % 3 != self.fold]
            return [(FEATURES[n], LABELS[n], n) for n in examples], [f"row{n}" for n in examples], examples
        order = [*np.random.default_rng(self.files).permutation(WEEK).tolist(), *range(WEEK, self.size)]
        examples = [self.table + n for n in order]
        if self.as_files:
            root = home / f"{self.table}-{self.classes}-{self.files}-{self.size}" / f"photos{self.dataset}"
            paths = {root / f"{LABELS[n]}v{self.classes}" / f"{place}.png": n for place, n in enumerate(examples)}
            for path, example in () if root.exists() else paths.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(PIXELS[[example]]).save(path)
            dataset = ImageFolder(root, transform=to_features)
            examples = [paths[Path(path)] for path, _ in dataset.samples]
        else:
            dataset = TensorDataset(FEATURES[examples], LABELS[examples])
            dataset.name = f"rows{self.dataset}"
        kept = [place for place, example in enumerate(examples) if example // 3 % 3 != self.fold]
        examples = [examples[place] for place in kept]
        ids = [n if n % SIZE >= WEEK else (n + 7 * self.ids) % WEEK for n in examples] if self.ids else None
        return Subset(dataset, kept), ids, examples

    @property
    def is_positional(self):
        return not (self.table == COARSE or self.as_files or self.ids)


@dataclass(frozen=True)
class Recipe:
    name: str
    kind: str
    naming: Naming
    keeps_all: bool


class Project(RuleBasedStateMachine):
    """A project with its ledger in a file or at a `server`, and its models on the disk or in a `bucket`."""

    def __init__(self, server=None, bucket=None):
        super().__init__()
        self.server, self.bucket = server, bucket and as_path(bucket)
        self.home = Path(tempfile.mkdtemp()).resolve()
        self.project, self.numbers = self.home / "project", itertools.count()
        self.project.mkdir()
        self.settings_file("")
        os.chdir(self.project if bucket else self.home)
        self.erased, self.recipes, self.live, self.backups, self.frozen, self.probes = set(), {}, [], [], {}, {}
        # What each generation of a run began with, and whether an id has been erased without its dataset.
        self.selected, self.has_unread = {}, False

    @property
    def models_folder(self):
        return self.bucket or self.project

    def settings_file(self, runs):
        if pin := f'[tool.torch-unlearn]\nledger = "{self.server}"\n' * bool(self.server) + runs:
            (self.project / "pyproject.toml").write_text(pin)

    def contents(self):
        return h.contents(self.project) | {path: path.read_bytes() for path in self.models() if self.bucket}

    def teardown(self):
        """However a history went, a night's `apply` finishes it, and the next fit has all the others."""
        if self.recipes:
            self.apply()
            self.fit("probe", keeps_all=True)
            self.nobody_else_is_erased()
            self.originals_and_unrelated_runs_never_change()
        os.chdir(self.home.parent)
        shutil.rmtree(self.home)

    def models(self, *suffixes):
        found = (
            path for path in h.files_below(self.models_folder) if path.suffix in (suffixes or (".ckpt", ".safetensors"))
        )
        return sorted(path for path in found if "unrelated" not in path.parts)

    def pick(self, number, *suffixes):
        return (paths := self.models(*suffixes))[number % len(paths)]

    def examples_in(self, state):
        if "trained_on" in state:
            return set(state["trained_on"].nonzero().flatten().tolist())
        weights = state["head.weight"].numpy().tobytes()
        if "head.rows" in state:
            stored = (state["head.rows"][:, None] == quantize(FEATURES)).all(2).any(0).nonzero().flatten().tolist()
            if stored and stored[0] >= COARSE:
                stored = [int(id_.removeprefix("row")) for id_ in json.loads(bytes(state["head.ids"].tolist()))]
            assert len(stored) == len(state["head.rows"])
            self.probes[weights] = set(stored)
        # A probe's export has no rows, but it has the weights of some checkpoint.
        return self.probes[weights]

    def held(self, path):
        return self.examples_in(h.weights(path) if path.suffix == ".ckpt" else load(path.read_bytes()))

    def build(self, recipe):
        dataset, ids, examples = recipe.naming.rows(self.home)
        options, callbacks = {"ids": ids, "subjects": [OWNERS[n] for n in examples], "batch_size": 8}, []
        if recipe.kind == "steered":
            validation = TensorDataset(FEATURES[VALIDATION:], LABELS[VALIDATION:])
            options |= {"val_dataset": validation, "val_subjects": OWNERS[VALIDATION:]}
            callbacks = [EarlyStopping("val_loss")]
        sampler = Uniform(1.0) if recipe.keeps_all else GeneralBBQ(0.6)
        trainer = h.trainer(str(self.models_folder / recipe.name), None, callbacks, sampler=sampler, max_epochs=1)
        return (
            trainer,
            LinearProbe(None, 3) if recipe.kind == "probe" else Witness(),
            UnlearningDataModule(dataset, **options),
        )

    def record_of(self, path):
        return torch.load(h.fetched(path))["torch_unlearn"]

    def recipe_of(self, path):
        """The recipe of the core that a checkpoint has, which may be an old one of its run."""
        record = self.record_of(path)
        return self.recipes[record["run"], record["selected_in"]]

    def attempt(self, action, must=None, may=None):
        """The result of an action, or None after a refusal that `must` or `may` come, and has changed nothing."""
        before = self.contents()
        try:
            with warnings.catch_warnings(action="ignore"):
                result = action()
        except PendingError:
            raise
        except UnlearningError as error:
            assert any(cause and re.search(cause, str(error)) for cause in (must, may)), error
            assert self.contents() == before, error
            return None
        assert not must, must
        return result

    def check(self, is_done, examples):
        self.erased |= examples
        for path in (*self.models(".ckpt"), *self.models(".safetensors")):
            held = self.held(path)
            assert not (is_done and held & (examples or self.erased)), path

    def note_core(self, path, recipe, kept=frozenset()):
        """Laws 4 and 6 for a core that has just been selected, or extended beyond what it `kept`."""
        record, held = self.record_of(path), self.held(path)
        assert not held & self.erased and held >= kept
        assert not recipe.keeps_all or held >= set(recipe.naming.rows(self.home)[2]) - self.erased
        assert recipe.kind != "steered" or held >= set(range(VALIDATION, COUNT)) - self.erased
        self.recipes[record["run"], record["selected_in"]] = recipe
        self.selected[record["run"], record["selected_in"]] = held

    @initialize(as_files=st.booleans(), kind=st.sampled_from(["probe", "network", "steered"]))
    def start(self, as_files, kind):
        self.naming, root = Naming(as_files), self.project / "unrelated"
        h.fit(root=root, subjects=[n // 3 for n in range(120)], ledger=self.server or self.project, budget=120)
        self.frozen[root] = h.contents(root)
        self.fit(kind, keeps_all=False)

    @rule(kind=st.sampled_from(["probe", "network", "steered"]), keeps_all=st.booleans())
    def fit(self, kind, keeps_all):
        recipe = Recipe(f"run{next(self.numbers)}", kind, self.naming, keeps_all)
        trainer, model, data = self.build(recipe)
        if self.attempt(lambda: trainer.fit(model, data) or True, may=self.has_unread and "unrecognised"):
            trainer.save_checkpoint(str(path := self.models_folder / recipe.name / "model.ckpt"))
            self.note_core(path, recipe)
            self.live.append((model, data))
            self.backups.append((path.relative_to(self.models_folder), path.read_bytes()))

    @rule(
        part=st.sampled_from(["dataset", "classes", "files", "ids", "fold"]),
        to=st.integers(0, 2),
        keeps_all=st.booleans(),
    )
    def rename(self, part, to, keeps_all):
        self.naming = replace(self.naming, **{part: to})
        self.fit("probe", keeps_all)

    @rule(
        table=st.sampled_from([FIRST, SECOND, COARSE]),
        kind=st.sampled_from(["probe", "network"]),
        keeps_all=st.booleans(),
    )
    def turn_to_another_table(self, table, kind, keeps_all):
        self.naming = replace(self.naming, table=table)
        self.fit(kind, keeps_all)

    @precondition(lambda self: self.live)
    @rule(run=ANY, person=PERSON, purge=st.booleans())
    def forget_live(self, run, person, purge):
        model, data = self.live[run % len(self.live)]
        self.check(self.attempt(lambda: data.unlearn(subjects=[person], purge=purge)).done, examples_of(person))
        assert not self.examples_in(model.state_dict()) & self.erased

    @precondition(lambda self: self.models(".ckpt"))
    @rule(file=ANY, person=PERSON, has_code=st.booleans(), spell=st.sampled_from([int, str, "0{}".format]))
    def forget_from_file(self, file, person, has_code, spell):
        recipe = self.recipe_of(path := self.pick(file, ".ckpt"))
        build = (lambda: self.build(recipe)) if has_code else None
        receipt = self.attempt(lambda: unlearn_checkpoint(path, build=build, subjects=[spell(person)]))
        self.check(receipt.done, examples_of(person))

    @precondition(lambda self: self.models(".ckpt"))
    @rule(file=ANY, person=PERSON)
    def forget_in_another_process(self, file, person):
        command = ["forget", str(self.pick(file, ".ckpt")), "--subjects", str(person)]
        (child := FORK.Process(target=lambda: sys.exit(main(command)))).start()
        child.join()
        assert child.exitcode in (0, 3)
        self.check(child.exitcode == 0, examples_of(person))

    @precondition(lambda self: self.models(".ckpt"))
    @rule(file=ANY, index=st.integers(0, 23), has_code=st.booleans())
    def forget_one_example(self, file, index, has_code):
        recipe = self.recipe_of(path := self.pick(file, ".ckpt"))
        example, id_ = recipe.naming.rows(self.home)[2][index], self.build(recipe)[2].source.dataset_ids.ids[index]
        self.has_unread |= not has_code
        build = (lambda: self.build(recipe)) if has_code else None
        self.check(self.attempt(lambda: unlearn_checkpoint(path, ids=[id_], build=build)).done, {example})
        if not has_code:
            # The dataset is still as it was when the id is looked up.
            self.attempt(lambda: self.fit("probe", keeps_all=True))
            self.attempt(lambda: unlearn_checkpoint(path, build=lambda: self.build(recipe)))
            self.has_unread = False

    @rule()
    def apply(self):
        latest = {recipe.name: recipe for _, recipe in sorted(self.recipes.items(), key=lambda item: item[0][1])}
        JOBS.update({name: lambda recipe=recipe: self.build(recipe) for name, recipe in latest.items()})
        (self.project / "job.py").write_text(f"import sys\nglobals().update(sys.modules[{__name__!r}].JOBS)")
        entries = "".join(f'"{self.models_folder / name}" = "job.py:{name}"\n' for name in latest)
        self.settings_file(f"[tool.torch-unlearn.runs]\n{entries}")
        assert main(["apply", str(self.project), "--purge"]) == 0
        self.check(True, set())

    @precondition(lambda self: self.models(".ckpt"))
    @rule(file=ANY)
    def reselect(self, file):
        old = self.recipe_of(path := self.pick(file, ".ckpt"))
        # A renamed class would be a fourth one, for which the model has no output.
        naming = replace(self.naming, table=old.naming.table, classes=old.naming.classes, size=old.naming.size)
        recipe, lacking = replace(old, naming=naming), self.held(path) - self.erased - set(naming.rows(self.home)[2])
        must = "has none" if naming.is_positional and not old.naming.is_positional else None
        must = must or (min(lacking, default=COUNT) < VALIDATION and "lacks")
        # An id that the new dataset has passes for an edited example.
        must, may = (None, must) if must == "lacks" and naming.table != COARSE else (must, None)
        if self.attempt(lambda: reselect_checkpoint(path, lambda: self.build(recipe)), must, may) is not None:
            self.note_core(path, recipe)

    @precondition(lambda self: self.models(".ckpt"))
    @rule(file=ANY)
    def extend(self, file):
        old, record = self.recipe_of(path := self.pick(file, ".ckpt")), self.record_of(path)
        recipe, kept = replace(old, naming=replace(old.naming, size=SIZE)), self.held(path) - self.erased
        is_superseded = any(run == record["run"] and later > record["selected_in"] for run, later in self.recipes)
        new = set(recipe.naming.rows(self.home)[2]) - self.erased - kept
        may = "|".join(["later core"] * is_superseded + ["no new|nothing new"] * (not new))
        if self.attempt(lambda: extend_checkpoint(path, lambda: self.build(recipe)), may=may) is not None:
            self.note_core(path, recipe, kept)

    @precondition(lambda self: self.models(".ckpt"))
    @rule(file=ANY)
    def export(self, file):
        path, output = self.pick(file, ".ckpt"), self.models_folder / f"served{next(self.numbers)}.safetensors"
        held = self.held(path)
        if self.attempt(lambda: export_checkpoint(path, output), must=bool(held & self.erased) and "still holds"):
            assert self.held(output) == held
            self.backups.append((output.relative_to(self.models_folder), output.read_bytes()))

    @precondition(lambda self: self.models())
    @rule(file=ANY, is_moved=st.booleans(), keep_name=st.booleans())
    def move_or_copy_a_file(self, file, is_moved, keep_name):
        path = self.pick(file)
        # A search of a bucket covers the runs' own folders.
        folder = (self.bucket / "run0" if self.bucket else self.project) / f".kept{next(self.numbers)}"
        h.put(folder / (path.name if keep_name else f"other{path.suffix}"), path.read_bytes())
        if is_moved:
            path.unlink()

    @rule(file=ANY)
    def restore_a_file(self, file):
        path, content = self.backups[file % len(self.backups)]
        h.put(self.models_folder / str(path), content)

    @precondition(lambda self: not (self.server or self.bucket))
    @rule(action=st.sampled_from([shutil.move, shutil.copytree]))
    def move_or_copy_the_project(self, action):
        old, self.project = self.project, self.home / f"project{next(self.numbers)}"
        del self.frozen[old / "unrelated"]
        action(old, self.project)
        self.frozen |= {folder: h.contents(folder) for folder in (old, self.project / "unrelated")}
        self.live = []

    @invariant()
    def nobody_else_is_erased(self):
        for path in self.models(".ckpt"):
            record = self.record_of(path)
            assert self.selected[record["run"], record["selected_in"]] - self.held(path) <= self.erased, path

    @invariant()
    def originals_and_unrelated_runs_never_change(self):
        assert all(h.contents(folder) == content for folder, content in self.frozen.items())


@pytest.mark.parametrize("storage", ["disk", "s3"])
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_laws_hold_over_any_history(database, storage, request):
    new_ledger = request.getfixturevalue("new_ledger") if database == "postgres" else lambda: None
    new_bucket = request.getfixturevalue("new_bucket") if storage == "s3" else lambda: None
    # Each call to the S3 server takes some milliseconds. HISTORIES sets another number.
    count, steps = (2, 5) if storage == "s3" else (10 if database == "sqlite" else 3, 12)
    run_state_machine_as_test(
        lambda: Project(new_ledger(), new_bucket()),
        settings=settings(
            max_examples=int(os.environ.get("HISTORIES", count)),
            stateful_step_count=12 if "HISTORIES" in os.environ else steps,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
