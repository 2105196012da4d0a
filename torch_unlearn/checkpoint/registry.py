"""Registering a successor for each stale version in MLflow's registry, and giving the stale one up."""

import copy
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torch_unlearn.checkpoint.derived import export_checkpoint
from torch_unlearn.checkpoint.opened import Build
from torch_unlearn.checkpoint.rebuild import call_build
from torch_unlearn.errors import UnlearningError, explain, some
from torch_unlearn.files import checkpoints, tracking
from torch_unlearn.files.headers import read_any
from torch_unlearn.files.project import DELETE, FILE, TABLE
from torch_unlearn.files.record import OTHER
from torch_unlearn.files.search import Search
from torch_unlearn.files.stores import REPLACES, Version, client_of
from torch_unlearn.ledger.index import EXPORT, FOREIGN, File
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.requests.plan import Plan


class _CannotWrite(UnlearningError):
    """A version has a form that only its maker can write again."""

    def __init__(self, why: str) -> None:
        super().__init__(f"{why} Register the new model yourself.")


class Renewal:
    """One `apply`'s work on the registry, once the runs have been retrained.

    Args:
        build_of: Gives the `build` that an entry in the settings names.

    Attributes:
        registered: The new versions.
        deleted: The versions that were given up. Their files are then like any other program's.
        stuck: For each stale version that stays, what it waits for.
    """

    def __init__(self, ledger: Ledger, found: Search, plan: Plan, build_of: Callable[[str], Build]) -> None:
        self.ledger, self.found, self.plan, self.build_of = ledger, found, plan, build_of
        self.registered, self.deleted, self.stuck = list[str](), list[str](), dict[str, str]()
        # The versions whose files are still needed as the pattern for their successor's.
        self._waiting: set[str] = set()
        # For each version that has been replaced, be it by way of others, the number of the latest in its line.
        self._successors: dict[tuple[str, str, str], str] = {}
        for version in found.stores.versions:
            self._note_successor(version, version.entry.tags.get(REPLACES, "").split(), version.entry.version)

    def _note_successor(self, version: Version, replaced: list[str], number: object) -> None:
        self._successors |= {(version.store, version.entry.name, old): str(number) for old in replaced}

    def _successor(self, version: Version) -> str | None:
        return self._successors.get((version.store, version.entry.name, str(version.entry.version)))

    def carry_out(self, purge: bool) -> None:
        files = [step.file for step in self.plan.steps if step.is_stale and step.file.kind == FOREIGN]
        parts = [(one, [f for f in files if f.path.is_relative_to(one.folder)]) for one in self.found.stores.versions]
        stale = [(version, files) for version, files in parts if files]
        latest = {(version.store, version.entry.name): version for version, _ in parts}.values()
        # In this order, a model's latest version stays its latest.
        for version, files in stale:
            with self._noting(version):
                self._see_to_successor(version, files, version in latest or bool(version.aliases or _stages(version)))
        for version, _ in stale:
            with self._noting(version):
                self._give_up(version, purge)

    @contextmanager
    def _noting(self, version: Version) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.stuck[str(version)] = f"{self.stuck.get(str(version), '')} {explain(error)}".strip()

    def _see_to_successor(self, version: Version, files: list[File], is_wanted: bool) -> None:
        self._waiting.add(str(version))
        if version.store not in self.found.stores.trusted:
            line = f'mlflow = "{version.store}"'
            raise UnlearningError(f"For `apply` to renew it, add {line} to [tool.{TABLE}] in {FILE}.")
        entry = self.found.entry(files[0].run)[1]
        if is_wanted and entry != DELETE and self._successor(version) is None:
            if entry is not None and not self._clean(files[0].run):
                raise UnlearningError("Its run has yet to be retrained.")
            family = (one for one in self.found.stores.versions if one.entry.name == version.entry.name)
            elders = [one for one in family if one is version or self._successor(one) == str(version.entry.version)]
            replaced = [str(one.entry.version) for one in elders]
            try:
                self._note_successor(version, replaced, self._register(version, files, replaced))
            except _CannotWrite as error:
                self.stuck[str(version)] = str(error)
        self._waiting.discard(str(version))

    def _give_up(self, version: Version, purge: bool) -> None:
        if str(version) in self._waiting:
            return
        client, entry = client_of(version.store), version.entry
        aliases, successor = version.aliases, self._successor(version)
        if successor is not None and self.found.settings.move_aliases:
            for alias in aliases:
                client.set_registered_model_alias(entry.name, alias, successor)
            aliases = []
        if in_use := aliases + _stages(version):
            to = f"to version {successor} (`move_aliases = true` moves aliases)" if successor else "to a clean version"
            raise UnlearningError(f"Move {some(in_use)} {to}, and run: torch-unlearn apply --purge")
        if not purge:
            said = f"Version {successor} takes its place. " if successor else ""
            raise UnlearningError(f"{said}To delete it, run: torch-unlearn apply --purge")
        client.delete_model_version(entry.name, entry.version)
        self.deleted.append(str(version))
        self.stuck.pop(str(version), None)

    def _clean(self, run: str) -> list[File]:
        """The clean checkpoints of a run's latest generation."""
        steps = (step for step in self.plan.steps if step.state == "clean" and step.file in self.found.present)
        files = [step.file for step in steps if step.file.run == run and step.file.is_checkpoint]
        latest = max((file.generation for file in files), default=0)
        return [file for file in files if file.generation == latest and read_any(file.path).weights != OTHER]

    def _source(self, run: str, is_best: bool) -> Path:
        """The checkpoint with a run's best weights, if it ranks any and they are wanted, or else with its last."""
        if not (files := self._clean(run)):
            raise _CannotWrite("Its run has no clean checkpoint.")

        def progress(file: File) -> tuple[int, bool, list[Any]]:
            saved = checkpoints.load(file.path)
            states = [state for state in saved.get("callbacks", {}).values() if state.get("monitor")]
            return saved["global_step"], not file.is_copy, [state.get("best_model_path") or "" for state in states]

        (*_, best), last = max(((progress(file), file) for file in files), key=lambda pair: pair[0])
        names = [Path(path).name for path in best if is_best]
        return next((file.path for file in files if file.path.name in names and file.is_top_k), last.path)

    def _build(self, run: str) -> Build:
        if (entry := self.found.entry(run)[1]) is None:
            raise UnlearningError(f"Only the model's code can write it again. Add its run under [tool.{TABLE}.runs].")
        return self.build_of(entry)

    def _register(self, version: Version, stale: list[File], replaced: list[str]) -> str:
        """Register a copy of a version's files, with a new one in the place of each that is stale."""
        client, old, is_file = client_of(version.store), version.entry, version.folder.is_file()
        top = version.folder.parent if is_file else version.folder
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name).resolve()
            for path in [version.folder] if is_file else (path for path in top.rglob("*") if path.is_file()):
                (local := folder.joinpath(*path.parts[len(top.parts) :])).parent.mkdir(parents=True, exist_ok=True)
                local.write_bytes(path.read_bytes())
            files = {folder.joinpath(*file.path.parts[len(top.parts) :]): file for file in stale}
            # The weights beside an ONNX file go into the new file itself.
            sides = {path.parent / span.beside for path in files for span in read_any(path).spans if span.beside}
            for path in files.keys() - sides:
                self._replace(path, files[path], folder)
            for path in sides:
                path.unlink(missing_ok=True)

            experiment = client.get_run(old.run_id).info.experiment_id if old.run_id else "0"
            run = client.create_run(experiment, run_name=f"{old.name} after erasures").info
            _describe(folder / "MLmodel", run.run_id)
            client.log_artifacts(run.run_id, str(folder), "model")
            client.set_terminated(run.run_id)
        source = f"{run.artifact_uri}/model" + f"/{version.folder.name}" * is_file
        tags, description = {REPLACES: " ".join(replaced)}, f"Version {old.version}, trained again without erased data."
        new = client.create_model_version(old.name, source, run.run_id, tags, description=description)
        self.registered.append(f"models:/{old.name}/{new.version}")
        return str(new.version)

    def _replace(self, path: Path, file: File, folder: Path) -> None:
        """Write a stale file anew, in the form that it has."""
        header, ledger = read_any(path), self.ledger
        source = self._source(file.run, file.is_top_k or header.kind == FOREIGN)
        if header.record is not None:
            path.write_bytes(source.read_bytes())
        elif header.kind == EXPORT:
            build = self._build(file.run) if header.inputs else None
            export = export_checkpoint(source, folder / f"{uuid.uuid4().hex}{header.suffix}", build, ledger=ledger.path)
            path.write_bytes(export.read_bytes())
            with ledger.lock():
                tracking.delete(ledger, export)
        elif path.relative_to(folder).as_posix() in ("data/model.pth", "data/model.pt2"):
            model = call_build(self._build(file.run)).restore(checkpoints.open_checkpoint(source))
            _save_as_before(model, path, folder)
        else:
            raise _CannotWrite(f"torch_unlearn cannot write its {path.name} again.")


def _stages(version: Version) -> list[str]:
    """The stage that a version is served under, if any. Stages came before aliases, and are never moved."""
    return [stage for stage in ("Staging", "Production") if stage == version.entry.current_stage]


def _describe(path: Path, run: str) -> None:
    """Make a copied MLmodel file that of a new model."""
    from mlflow.models import Model

    if path.exists():
        described = Model.load(str(path))
        described.run_id, described.model_id, described.artifact_path = run, None, "model"
        described.model_uuid = uuid.uuid4().hex
        described.save(str(path))


def _save_as_before(model: nn.Module, path: Path, folder: Path) -> None:
    """Save the part of a model that a folder of MLflow's PyTorch flavour holds, in the place of its file."""
    import mlflow.pytorch

    old, options = mlflow.pytorch.load_model(str(folder), map_location="cpu"), {"serialization_format": "pickle"}
    if path.suffix == ".pt2":
        example, signature = torch.export.load(path).example_inputs[0], mlflow.models.Model.load(str(folder)).signature
        options = {"serialization_format": "pt2", "input_example": example, "signature": signature}
        parts = (part for part in model.modules() if _computes_the_same(part, old, example))
    else:
        parts = (part for part in model.modules() if _layout(part) == _layout(old))
    if (part := next(parts, None)) is None:
        raise _CannotWrite("It is not the run's model or a part of that, or it was logged without `model.eval()`.")
    with tempfile.TemporaryDirectory() as name:
        mlflow.pytorch.save_model(part, new := Path(name, "model"), pip_requirements=[], **options)
        path.write_bytes((new / "data" / path.name).read_bytes())


def _layout(module: nn.Module) -> list[Any]:
    return [[(name, type(part).__name__) for name, part in module.named_modules()], list(module.state_dict())]


def _computes_the_same(part: nn.Module, graph: nn.Module, example: Any) -> bool:
    """Whether a module, if it had a graph's weights, would give that graph's output."""
    if not (names := dict(part.named_parameters()).keys()) or names != dict(graph.named_parameters()).keys():
        return False
    try:
        (twin := copy.deepcopy(part)).load_state_dict(graph.state_dict(), strict=False)
        torch.testing.assert_close(twin(*example), graph(*example))
    except (AssertionError, RuntimeError, TypeError):
        return False
    return True
