"""A run's Trainer, model and data, from a LightningCLI config or from the user's function."""

import argparse
import runpy
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch_unlearn.checkpoint.opened import Build
from torch_unlearn.errors import UnlearningError, require
from torch_unlearn.files.record import RunRecord
from torch_unlearn.places import as_path, is_remote


def ranks_of(record: RunRecord) -> int:
    """How many ranks a run is retrained with."""
    return 1 if record.probe else int(record.conditions["world_size"])


def is_function(entry: str) -> bool:
    """Whether an entry in the settings is FILE.py:FUNCTION, and not a config file."""
    return ".py:" in entry


def from_entry(entry: str) -> Build:
    return from_function(entry) if is_function(entry) else partial(from_config, entry, [])


@contextmanager
def own_arguments(what: str) -> Iterator[None]:
    """The time in which the user's code makes a run's objects. It sees no arguments of ours, and cannot end us."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    except SystemExit as stop:
        raise UnlearningError(f"{what} ended the program, with code {stop.code}. Have it return instead.") from stop
    finally:
        sys.argv = arguments


def from_function(name: str) -> Build:
    file, _, function = name.rpartition(":")
    if not Path(file).is_file():
        raise UnlearningError(f"A build is given as FILE.py:FUNCTION, and {file or name!r} is not such a file.")
    sys.path.insert(0, str(Path(file).resolve().parent))
    with own_arguments(file):
        build = runpy.run_path(file).get(function)
    if not callable(build):
        raise UnlearningError(f"{file} has no function {function!r}. Name one that returns (trainer, model, data).")
    return own_arguments(name)(build)


def parse_config(config: str, overrides: list[str]) -> Any:
    require("jsonargparse", "cli")
    from jsonargparse import ArgumentError
    from lightning.pytorch import LightningModule
    from lightning.pytorch.cli import LightningCLI

    from torch_unlearn.lightning.datamodule import UnlearningDataModule

    class SavedConfigCLI(LightningCLI):
        def add_arguments_to_parser(self, parser: Any) -> None:
            # The config that LightningCLI saves has the arguments of `fit` too.
            for name in ("ckpt_path", "weights_only"):
                parser.add_argument(f"--{name}", type=Any, help=argparse.SUPPRESS)

    if not (path := as_path(config)).is_file():
        raise UnlearningError(f"There is no config at {config}. Check the path.")
    if is_remote(path):
        with tempfile.TemporaryDirectory() as folder:
            (local := Path(folder, path.name)).write_bytes(path.read_bytes())
            return parse_config(str(local), overrides)
    # The config may name the user's own classes, as it could with `python -m`.
    sys.path.append(str(Path.cwd()))
    try:
        # LightningCLI warns if it is given arguments while the process has some too.
        with own_arguments(config):
            return SavedConfigCLI(
                LightningModule,
                UnlearningDataModule,
                save_config_callback=None,
                subclass_mode_model=True,
                subclass_mode_data=_names_data_class(config),
                seed_everything_default=0,
                args=["--config", config, *overrides],
                run=False,
                parser_kwargs={"exit_on_error": False},
            )
    except (ArgumentError, TypeError, ValueError) as error:
        raise UnlearningError(f"The config {config} cannot be used: {_own_cause(error)}") from error


def _names_data_class(config: str) -> bool:
    """Whether `data` has a class_path, such as that of `from_datamodule`, in place of the DataModule's arguments."""
    import yaml

    try:
        return "class_path" in yaml.safe_load(Path(config).read_bytes())["data"]
    except (yaml.YAMLError, KeyError, TypeError):
        # The parser says what is wrong with such a file.
        return False


def _own_cause(error: BaseException) -> BaseException:
    """The library's refusal, where jsonargparse has buried it in a list of the types that it tried."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, UnlearningError):
        cause = cause.__cause__ or cause.__context__
    return cause or error


def from_config(config: str, overrides: list[str], ranks: int = 1) -> tuple[Any, Any, Any]:
    """The objects of a config. For one rank it is overruled, as its `devices` may mean more on this machine."""
    alone = ["--trainer.devices=1", "--trainer.num_nodes=1", "--trainer.strategy=auto"]
    cli = parse_config(config, [*alone, *overrides] if ranks == 1 else overrides)
    return cli.trainer, cli.model, cli.datamodule
