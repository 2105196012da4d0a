import io
import json
import os
import subprocess
import sys
from pathlib import Path

import fsspec
import lightning.pytorch as L
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset, TensorDataset
from torchmetrics import CatMetric

from tests import servers
from torch_unlearn import GeneralBBQ, LinearProbe, SelectiveSampling, UnlearningDataModule
from torch_unlearn.places import as_path, without_secrets

REPO = Path(__file__).parents[1]
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
# For some root folders, a ledger in place of the file in that folder.
LEDGERS = {}


def needs(*names):
    """Skip a test that needs servers or tools which are not installed, unless they are required."""
    if lacking := servers.lacking(*names):
        (pytest.fail if os.environ.get("REQUIRE_SERVICES") else pytest.skip)(f"needs {lacking}")


def write_settings(text):
    """Write run/pyproject.toml, with a pin if the ledger is on a server."""
    pin = f'ledger = "{without_secrets(LEDGERS["run"])[0]}"\n' if LEDGERS else ""
    put("run/pyproject.toml", f"[tool.torch-unlearn]\n{pin}{text}".encode())


def blobs(count=120, seed=0, classes=3):
    random = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % classes
    return torch.randn(count, 8, generator=random) + 2 * torch.eye(8)[labels], labels


def vectors(count=120, seed=0):
    return TensorDataset(*blobs(count, seed))


def names(count=120):
    return [f"img_{number:04}.jpg" for number in range(count)]


class Watched(Dataset):
    """Notes which indices are read."""

    def __init__(self, rows):
        self.rows, self.reads = rows, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.rows[index]


class Net(L.LightningModule):
    """Leaks on purpose: it keeps inputs in a metric and in a plain attribute."""

    fail_at = None

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3)
        self.layers, self.inputs, self.seen = nn.Sequential(*layers), CatMetric(), []

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch, batch_idx):
        if Net.fail_at == self.global_step:
            raise RuntimeError("boom")
        self.seen.append(batch[0])
        self.inputs.update(batch[0].flatten())
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches + 4
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def trainer(root="run", budget=24, callbacks=(), encoder=None, sampler=None, **options):
    select = SelectiveSampling(sampler or GeneralBBQ(budget), encoder)
    options = {**QUIET, "max_epochs": 2, "default_root_dir": root, **options}
    return L.Trainer(callbacks=[select, *callbacks], **options)


def fit(model=None, dataset=None, root="run", budget=24, callbacks=(), options=None, **data_options):
    """Fit a probe, or the given model, and return (trainer, model, data). Each root has a ledger of its own."""
    Path(root).mkdir(parents=True, exist_ok=True)
    defaults = {"batch_size": 8, "ledger": LEDGERS.get(root, Path(root, "unlearning.sqlite"))}
    data = UnlearningDataModule(vectors() if dataset is None else dataset, **defaults | data_options)
    built = trainer(root, budget, callbacks, **options or {}), LinearProbe(None, 3) if model is None else model, data
    built[0].fit(*built[1:])
    return built


def fit_survivors(data, model=None, root="fresh", **options):
    """A first fit that sees the surviving core and nothing else."""
    rows = [data.train_dataset[index] for index in data.queried_indices]
    return fit(model, rows, root, ids=data.queried_ids, **options)


def saved(model=None, path="run/model.ckpt", **options):
    built = fit(model, **options)
    built[0].save_checkpoint(path)
    return built


def outside(data, count=1):
    return sorted(set(range(len(data.train_dataset))) - set(data.queried_indices))[:count]


def same(first, second):
    first, second = (thing if isinstance(thing, dict) else thing.state_dict() for thing in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def copy_state(thing):
    return {name: tensor.clone() for name, tensor in thing.state_dict().items()}


def weights(path):
    return dict(torch.load(fetched(path), weights_only=True)["state_dict"])


def fetched(path):
    return io.BytesIO(as_path(path).read_bytes())


def core_in(path):
    return json.loads(bytes(torch.load(fetched(path))["torch_unlearn"]["manifest"]["ids"].tolist()))


def put(path, content):
    """Write a local or a remote file, as another program would."""
    system, name = fsspec.url_to_fs(str(path))
    system.makedirs(name.rpartition("/")[0], exist_ok=True)
    system.pipe_file(name, content)


def files_below(folder):
    system, name = fsspec.url_to_fs(str(folder))
    system.invalidate_cache()
    return [as_path(folder) / found[len(name) + 1 :] for found in sorted(system.find(name))]


def contents(folder="."):
    """Every file's bytes, but for those of the ledger's locks, which are empty."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if path.suffix != ".lock" and path.parent.suffix != ".runs"}


def holders(needle, folder="."):
    return [path for path, content in contents(folder).items() if needle in content]


def reachable(*roots):
    """The bytes of every tensor, array and string that can be reached from the roots, datasets apart."""
    found, seen, queue = [], set(), list(roots)
    while queue:
        thing = queue.pop()
        if id(thing) in seen or isinstance(thing, TensorDataset | type | type(os)):
            continue
        seen.add(id(thing))
        if isinstance(thing, torch.Tensor):
            found.append(torch.empty(0, dtype=torch.uint8).set_(thing.untyped_storage()).numpy().tobytes())
        elif isinstance(thing, np.ndarray):
            found.append(thing.tobytes())
        elif isinstance(thing, dict):
            queue += [*thing, *thing.values()]
        elif isinstance(thing, list | tuple | set):
            queue += thing
        elif isinstance(thing, str):
            found.append(thing.encode())
        queue += getattr(thing, "__dict__", {}).values()
    return b"|".join(found)


def photos(root, classes=("cat", "dog", "eel"), each=8, seed=0):
    random = np.random.default_rng(seed)
    for number, name in enumerate(classes):
        Path(root, name).mkdir(parents=True)
        for index in range(each):
            pixels = random.integers(0, 100, (12, 12, 3), dtype=np.uint8)
            pixels[:, 4 * number : 4 * number + 4] += 150
            Image.fromarray(pixels).save(Path(root, name, f"{index}.png"))
    return root


def python(*arguments, check=True):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=280)
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done
