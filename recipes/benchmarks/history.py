"""What a request costs as a project ages, and at the limits."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file
from torch.utils.data import TensorDataset

from recipes.benchmarks.shared import duration, header, quiet_trainer, row, seconds
from torch_unlearn import (
    GeneralBBQ,
    LinearProbe,
    SelectiveSampling,
    UnlearningDataModule,
    erasure_status,
    record_request,
    unlearn_checkpoint,
)
from torch_unlearn.checkpoint.opened import Opened
from torch_unlearn.files.lists import MAX_BYTES, MAX_LINES
from torch_unlearn.files.search import search
from torch_unlearn.requests.recording import record_names
from torch_unlearn.requests.request import Names

COMMAND = (sys.executable, "-m", "torch_unlearn")
EXAMPLES, EACH, FILES_A_FOLDER = 20_000, 10, 100


class Project:
    """Probes on tables of their own, among other files, with a ledger that has already erased some people."""

    def __init__(self, folder: Path, runs: int, files: int, erased: int) -> None:
        self.folder, self.runs, self.files, self.erased = folder, runs, files, erased
        folder.mkdir()
        for run in range(runs):
            features = torch.randn(EXAMPLES, 32, generator=torch.Generator().manual_seed(run))
            owners = [f"person{(run * EXAMPLES + index) // EACH}" for index in range(EXAMPLES)]
            dataset = TensorDataset(features, features[:, :3].argmax(1))
            self.data = UnlearningDataModule(dataset, subjects=owners, ledger=folder)
            sampling = SelectiveSampling(GeneralBBQ(0.05, subjects=0.15))
            trainer = quiet_trainer(folder / f"run{run}", callbacks=[sampling], enable_checkpointing=False)
            trainer.fit(LinearProbe(), self.data)
            trainer.save_checkpoint(path := folder / f"run{run}" / "model.ckpt")
        self.path, self.used = path, self.data.queried_subjects
        self.unused = sorted(set(owners) - set(self.used))
        for number in range(files):
            (file := folder / "other" / str(number // FILES_A_FOLDER) / f"{number}.txt").parent.mkdir(0o777, True, True)
            file.write_text("Another program's file.")
        for start in range(0, erased, 1000):
            names = [f"user{number}" for number in range(start, min(start + 1000, erased))]
            record_request(folder, subjects=names, reference={name: f"T-{start + n}" for n, name in enumerate(names)})

    def to_project(self) -> None:
        assert record_request(self.folder, subjects=[self.unused.pop()]).done

    def to_checkpoint(self) -> None:
        assert not unlearn_checkpoint(self.path, subjects=[self.unused.pop()]).retrained

    def live(self) -> None:
        assert not self.data.unlearn(subjects=[self.unused.pop()]).retrained

    def command(self) -> None:
        arguments = [*COMMAND, "forget", self.folder, "--subjects", self.unused.pop()]
        subprocess.run(arguments, check=True, capture_output=True)

    def record_used(self) -> None:
        """Only the first step of such a request, after which it cannot be lost."""
        ledger = Opened.anything(self.folder, None).ledger
        assert not record_names(ledger, None, (), Names(subjects=[self.used.pop()])).is_done

    def finish_used(self) -> None:
        receipt = record_request(self.folder, subjects=[self.used.pop()])
        assert receipt.done and receipt.retrained

    def search(self) -> None:
        assert search(Opened.anything(self.folder, None).ledger, self.folder).walk.count >= self.files

    def evidence(self) -> None:
        found = erasure_status(self.folder, subjects=[f"user{number}" for number in range(self.erased // 100)])
        assert found[-1]["requests"][0]["reference"]


def _medians(steps: list[Callable[[], object]], rounds: int) -> list[float]:
    """The steps take turns, so that they share whatever else the machine is doing."""
    return list(map(median, zip(*([seconds(step) for step in steps] for _ in range(rounds)), strict=True)))


def _growth(projects: tuple[Project, Project], rounds: int) -> None:
    header("", *(f"{one.runs:,} runs, {one.files:,} files, {one.erased:,} erased" for one in projects), "ratio")
    for name, way, repeats in (
        ("someone in no core: `record_request`", Project.to_project, rounds),
        ("the same: `unlearn_checkpoint`", Project.to_checkpoint, rounds),
        ("the same: `data.unlearn`", Project.live, rounds),
        ("the same: `torch-unlearn forget`", Project.command, rounds),
        ("someone in a core: until it is recorded", Project.record_used, rounds),
        ("a first search", Project.search, 1),
        ("a later search", Project.search, 3),
        ("someone in a core: searched, updated and done", Project.finish_used, 3),
        ("evidence for a hundredth of the erased, with its search", Project.evidence, 3),
    ):
        first, last = _medians([lambda one=one, way=way: way(one) for one in projects], repeats)
        row(name, duration(first), duration(last), last / first)
    sizes = [(one.folder / "unlearning.sqlite").stat().st_size / 1e6 for one in projects]
    row("the ledger", *(f"{size:.0f} MB" for size in sizes), sizes[1] / sizes[0])
    header("files searched a second", "command", "import torch", "ratio")
    importing = [sys.executable, "-c", "import torch"]
    times = _medians([projects[1].search, projects[1].command, lambda: subprocess.run(importing, check=True)], 5)
    row(f"{projects[1].files / times[0]:,.0f}", *map(duration, times[1:]), times[1] / times[2])


def _measure(*arguments: object) -> tuple[str, float, float]:
    """What a command prints, its seconds, and its peak memory in MB."""
    # A fresh process starts it, as the peak that Linux reports would otherwise include this one's.
    code = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    whole, printed = [sys.executable, "-c", code, *COMMAND, *map(str, arguments)], []
    taken = seconds(lambda: printed.append(subprocess.check_output(whole, text=True)))
    return printed[0], taken, int(printed[0].split()[-1]) / 1e3


def _beside_foreign(project: Project, megabytes: int) -> None:
    header("`status` beside another program's file", "time", "peak memory")
    shape = LinearProbe.load_from_checkpoint(project.path).head.state_dict()["weight"].shape
    path = project.folder / "theirs"
    for name, save in (
        ("none", lambda: path.write_text("")),
        ("torch.save of tensors", lambda: torch.save(list(torch.ones(100, megabytes * 2500).unbind()), path)),
        (
            "torch.save of a NumPy array",
            lambda: torch.save(torch.ones(megabytes * 250_000).numpy(), path, pickle_protocol=4),
        ),
        ("safetensors", lambda: save_file({"large": torch.ones(megabytes * 250_000), "head": torch.rand(shape)}, path)),
    ):
        save()
        _, taken, peak = _measure("status", project.folder)
        row(f"{name}, {path.stat().st_size / 1e6:,.0f} MB", duration(taken), f"{peak:.0f} MB")
    path.unlink()


def _largest_file(project: Project, lines: int) -> None:
    """Distinct names of the length that fills both limits at once."""
    path, width = project.path.with_name("request.csv"), MAX_BYTES // MAX_LINES - len("User\n")
    with path.open("w") as file:
        file.write("subject\n")
        file.writelines(f"User{number:0{width}}\n" for number in range(lines - 1))
    printed, taken, peak = _measure("forget", project.path, "--file", path)
    assert printed.startswith("Done")
    header("request file", "names", "time", "peak memory")
    row(f"{path.stat().st_size / 1e6:.0f} MB", f"{lines - 1:,}", duration(taken), f"{peak / 1e3:.2f} GB")


def run(
    usual: tuple[int, int, int] = (20, 20_000, 100_000), megabytes: int = 1000, lines: int = MAX_LINES, rounds: int = 15
) -> None:
    """`usual` is the number of runs, of other files and of erased people. A second project has ten times each."""
    with tempfile.TemporaryDirectory() as folder:
        small, large = (Project(Path(folder, str(scale)), *(scale * size for size in usual)) for scale in (1, 10))
        _growth((small, large), rounds)
        _beside_foreign(small, megabytes)
        _largest_file(small, lines)
