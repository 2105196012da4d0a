"""What a request costs as a project ages, and at the limits."""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
from torch.utils.data import TensorDataset

from recipes.benchmarks.shared import duration, header, quiet_trainer, row, seconds
from torch_unlearn import GeneralBBQ, LinearProbe, SelectiveSampling, UnlearningDataModule, unlearn_checkpoint
from torch_unlearn.store.tables import MAX_BYTES, MAX_LINES

COMMAND = (sys.executable, "-m", "torch_unlearn")
EXAMPLES, EACH = 20_000, 10


class Project:
    """A probe with many checkpoints, whose ledger has already erased some people."""

    def __init__(self, folder: Path, files: int, erased: int) -> None:
        features = torch.randn(EXAMPLES, 32, generator=torch.Generator().manual_seed(0))
        owners = [f"person{index // EACH}" for index in range(EXAMPLES)]
        dataset = TensorDataset(features, features[:, :3].argmax(1))
        self.data = UnlearningDataModule(dataset, subjects=owners, ledger=folder / "unlearning.sqlite")
        sampling = SelectiveSampling(GeneralBBQ(0.05, subjects=0.15))
        trainer = quiet_trainer(folder, callbacks=[sampling], enable_checkpointing=False)
        trainer.fit(LinearProbe(), self.data)
        for number in range(files):
            trainer.save_checkpoint(folder / f"{number}.ckpt")
        self.path = folder / "0.ckpt"
        for start in range(0, erased, 1000):
            unlearn_checkpoint(self.path, subjects=[f"user{n}" for n in range(start, min(start + 1000, erased))])
        self.unused = sorted(set(owners) - set(self.data.queried_subjects))

    def live(self) -> None:
        assert not self.data.unlearn(subjects=[self.unused.pop()]).retrained

    def from_file(self) -> None:
        assert not unlearn_checkpoint(self.path, subjects=[self.unused.pop()]).retrained

    def command(self) -> None:
        subprocess.run(
            [*COMMAND, "forget", self.path, "--subjects", self.unused.pop()], check=True, capture_output=True
        )


def _ageing(young: Project, old: Project, sizes: tuple[int, int], rounds: int) -> None:
    header("a person who is in no model", *(f"after {size:,} erasures" for size in sizes), "ratio")
    for name, way in (("DataModule", Project.live), ("checkpoint", Project.from_file), ("command", Project.command)):
        times = [[seconds(way, project) for project in (young, old)] for _ in range(rounds)]
        first, last = (median(column) for column in zip(*times, strict=True))
        row(name, duration(first), duration(last), last / first)


def _start_up(project: Project, rounds: int) -> None:
    steps = (project.command, lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True))
    command, importing = map(median, zip(*([seconds(step) for step in steps] for _ in range(rounds)), strict=True))
    header("command", "import torch", "ratio")
    row(duration(command), duration(importing), command / importing)


def _largest_file(project: Project, lines: int) -> None:
    """Distinct names of the length that fills both limits at once."""
    path, width = project.path.with_name("request.csv"), MAX_BYTES // MAX_LINES - len("User\n")
    with path.open("w") as file:
        file.write("subject\n")
        file.writelines(f"User{number:0{width}}\n" for number in range(lines - 1))
    # A fresh process starts the command, as the peak that Linux reports would otherwise include this one's.
    measure = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    arguments = [sys.executable, "-c", measure, *COMMAND, "forget", project.path, "--file", path]
    printed: list[str] = []
    taken = seconds(lambda: printed.append(subprocess.check_output(arguments, text=True)))
    assert printed[0].startswith("Done")
    header("request file", "names", "time", "peak memory")
    row(
        f"{path.stat().st_size / 1e6:.0f} MB",
        f"{lines - 1:,}",
        duration(taken),
        f"{int(printed[0].split()[-1]) / 1e6:.2f} GB",
    )


def run(files: int = 200, sizes: tuple[int, int] = (1000, 1_000_000), lines: int = MAX_LINES, rounds: int = 15) -> None:
    with tempfile.TemporaryDirectory() as folder:
        young, old = (Project(Path(folder, str(size)), files, size) for size in sizes)
        _ageing(young, old, sizes, rounds)
        _start_up(old, rounds)
        _largest_file(young, lines)
