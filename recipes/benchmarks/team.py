"""A ledger on PostgreSQL and checkpoints in S3, both served on this machine. It needs the `services` extra."""

import tempfile
from contextlib import chdir
from pathlib import Path
from statistics import median
from unittest.mock import patch

import fsspec
import torch
from torch import nn
from torch.utils.data import TensorDataset

from recipes.benchmarks.shared import duration, header, quiet_trainer, row, seconds
from tests import servers
from torch_unlearn import GeneralBBQ, LinearProbe, SelectiveSampling, UnlearningDataModule, record_request
from torch_unlearn.checkpoint.opened import Opened
from torch_unlearn.checkpoint.status import status
from torch_unlearn.checkpoint.upkeep import init_project
from torch_unlearn.places import Remote
from torch_unlearn.requests.recording import record_names
from torch_unlearn.requests.request import Names

EXAMPLES, ROUNDS = 20_000, 25


def _fit(path: str, megabytes: int) -> UnlearningDataModule:
    features, encoder = torch.randn(EXAMPLES, 32), nn.Identity()
    encoder.register_buffer("weights", torch.zeros(megabytes * 250_000))
    owners = [f"person{index // 10}" for index in range(EXAMPLES)]
    data = UnlearningDataModule(TensorDataset(features, features[:, :3].argmax(1)), subjects=owners)
    trainer = quiet_trainer(
        "run", callbacks=[SelectiveSampling(GeneralBBQ(0.05, subjects=0.15))], enable_checkpointing=False
    )
    trainer.fit(LinearProbe(encoder), data)
    trainer.save_checkpoint(path)
    return data


def _recording(erased: int) -> None:
    used = _fit("run/model.ckpt", 0).queried_subjects
    for start in range(0, erased, 10_000):
        names = [f"user{number}" for number in range(start, min(start + 10_000, erased))]
        record_request(subjects=names, reference={name: f"T-{start + n}" for n, name in enumerate(names)})
    free = [seconds(lambda n=n: record_request(subjects=[f"stranger{n}"])) for n in range(ROUNDS)]
    stored = [
        seconds(lambda name=name: record_names(Opened.anything(".", None).ledger, None, (), Names(subjects=[name])))
        for name in used[:ROUNDS]
    ]
    header(f"after {erased:,} erasures", "median", "worst")
    row("recording someone in no core", duration(median(free)), duration(max(free)))
    row("recording someone in a core", duration(median(stored)), duration(max(stored)))
    row("`status`", duration(seconds(status, ".")), "")


def _status(bucket: str, files: int, megabytes: int) -> None:
    _fit(f"{bucket}/0.ckpt", megabytes)
    system, answers, call = fsspec.filesystem("s3"), [], Remote.call
    for number in range(1, files):
        system.cp_file(f"{bucket}/0.ckpt", f"{bucket}/{number}.ckpt")

    def counted(*arguments: object, **options: object) -> object:
        answers.append(call(*arguments, **options))
        return answers[-1]

    with patch.object(Remote, "call", counted):
        found = []
        taken = seconds(lambda: found.extend(status(".")[0]["files"]))
    read, whole = sum(len(answer) for answer in answers if isinstance(answer, bytes)), system.du(bucket)
    header("`status` of checkpoints that the ledger has yet to meet", "their size", "read", "share", "time")
    row(len(found), f"{whole / 1e9:.1f} GB", f"{read / 1e6:.1f} MB", f"{read / whole:.2%}", duration(taken))


def run(erased: int = 1_000_000, files: int = 200, megabytes: int = 100) -> None:
    with servers.postgres() as server, servers.s3():
        for measure in (lambda: _recording(erased), lambda: _status(servers.new_bucket(), files, megabytes)):
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                init_project(Path(folder), server.new_database())
                measure()
