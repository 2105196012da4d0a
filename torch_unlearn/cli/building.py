"""A run's Trainer, model and data, from a LightningCLI config or from the user's function."""

import runpy
import sys
from pathlib import Path
from typing import Any

from torch_unlearn.checkpoint.opening import Build
from torch_unlearn.errors import UnlearningError, require
from torch_unlearn.store import documents, files

MODEL, CONFIG = "model.ckpt", "config.yaml"
_NAMES = ("ids", "subjects", "val_ids", "val_subjects", "test_ids", "test_subjects", "classes")


def from_function(name: str) -> Build:
    file, _, function = name.rpartition(":")
    if not Path(file).is_file():
        raise UnlearningError(f"--build takes FILE.py:FUNCTION, and {file or name!r} is not such a file.")
    sys.path.insert(0, str(Path(file).resolve().parent))
    build = runpy.run_path(file).get(function)
    if not callable(build):
        raise UnlearningError(f"{file} has no function {function!r}. Name one that returns (trainer, model, data).")
    return build


def _parse(config: str, overrides: list[str]) -> Any:
    require("jsonargparse", "cli")
    from unittest.mock import patch

    from jsonargparse import ArgumentError
    from lightning.pytorch import LightningModule
    from lightning.pytorch.cli import LightningCLI

    from torch_unlearn.lightning.datamodule import UnlearningDataModule

    if not Path(config).is_file():
        raise UnlearningError(f"There is no config at {config}. Check the path.")
    # The config may name the user's own classes, as it could with `python -m`.
    sys.path.append(str(Path.cwd()))
    try:
        # LightningCLI warns if it is given arguments while the process has some too.
        with patch.object(sys, "argv", sys.argv[:1]):
            return LightningCLI(
                LightningModule,
                UnlearningDataModule,
                save_config_callback=None,
                subclass_mode_model=True,
                subclass_mode_data=_names_data_class(config),
                seed_everything_default=0,
                args=["--config", config, *overrides],
                run=False,
                auto_configure_optimizers=False,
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
    cli = _parse(config, [*alone, *overrides] if ranks == 1 else overrides)
    return cli.trainer, cli.model, cli.datamodule


def _names(section: Any) -> list[str]:
    """The entries of a config's section that list ids, subjects or classes."""
    return [name for name in _NAMES if section and isinstance(section.get(name), list | dict)]


def fit(config: str, overrides: list[str]) -> dict[str, Any]:
    """Train, save the final model and the whole config side by side, and test. Only the first rank reports."""
    cli = _parse(config, overrides)
    trainer, data = cli.trainer, cli.datamodule
    if names := _names(cli.config.data.get("init_args")) + _names(cli.config.data.get("dict_kwargs")):
        raise UnlearningError(
            f"The config lists {names} under a class_path, where erased names could not be taken out of its saved "
            "copy. Give the name of the dataset's column or attribute instead."
        )
    folder = Path(trainer.log_dir or ".") if trainer.world_size == 1 else None
    if folder is not None and (folder / MODEL).exists():
        raise UnlearningError(f"{folder / MODEL} is from an earlier run. Remove it, or set --trainer.default_root_dir.")
    if folder is not None:
        documents.refuse_foreign(folder / CONFIG)
    trainer.fit(cli.model, data)
    folder = folder or Path(trainer.log_dir or ".")
    trainer.save_checkpoint(folder / MODEL, weights_only=False)
    if data.index is not None:
        has_names = bool(_names(cli.config.data))
        text = documents.CONFIG_TITLE + cli.parser.dump(cli.config, skip_none=False)
        documents.write_document(data.index, files.locate(folder / CONFIG), text, data.run.current, has_names)
    tested = trainer.test(cli.model, data, verbose=False) if data.test_dataset is not None else []
    scores = {name: value for of_loader in tested for name, value in of_loader.items()}
    result = {"checkpoint": str(folder / MODEL), "config": str(folder / CONFIG)}
    sizes = {"examples": len(data.train_dataset), "core": len(data.queried_ids)}
    if data.source.dataset_ids.subjects is not None:
        sizes |= {"subjects": len(data.source.dataset_ids.owned), "core_subjects": len(data.queried_subjects)}
    return result | sizes | {name: round(value, 4) for name, value in scores.items()} if trainer.is_global_zero else {}
