"""Training from a LightningCLI config."""

from pathlib import Path
from typing import Any

from torch_unlearn.checkpoint.building import parse_config
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk, documents
from torch_unlearn.requests.redaction import redact

MODEL, CONFIG = "model.ckpt", "config.yaml"
_NAMES = ("ids", "subjects", "val_ids", "val_subjects", "test_ids", "test_subjects", "classes")


def _names(section: Any) -> list[str]:
    """The entries of a config's section that list ids, subjects or classes."""
    return [name for name in _NAMES if section and isinstance(section.get(name), list | dict)]


def fit_config(config: str, overrides: list[str]) -> dict[str, Any]:
    """Train, save the final model and the whole config side by side, and test. Only the first rank reports."""
    cli = parse_config(config, overrides)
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
    if data.found_ledger is not None:
        has_names = bool(_names(cli.config.data))
        text = documents.CONFIG_TITLE + cli.parser.dump(cli.config, skip_none=False)
        documents.write_document(data.found_ledger, disk.locate(folder / CONFIG), text, data.run.current, has_names)
        with data.found_ledger.lock():
            redact(data.found_ledger, [data.run.current], is_dry=False)
    tested = trainer.test(cli.model, data, verbose=False) if data.test_dataset is not None else []
    scores = {name: value for of_loader in tested for name, value in of_loader.items()}
    result = {"checkpoint": str(folder / MODEL), "config": str(folder / CONFIG)}
    sizes = {"examples": len(data.train_dataset), "core": len(data.queried_ids)}
    if data.source.dataset_ids.subjects is not None:
        sizes |= {"subjects": len(data.source.dataset_ids.owned), "core_subjects": len(data.queried_subjects)}
    return result | sizes | {name: round(value, 4) for name, value in scores.items()} if trainer.is_global_zero else {}
