"""Every use of a private attribute of Lightning or torch. One that has been renamed is refused, never passed over."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import lightning
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger
from lightning.pytorch.utilities.compile import from_compiled

from torch_unlearn.errors import UnlearningError

_UPLOAD_SWITCHES = ("_log_model", "_log_model_checkpoints")


def _get(owner: object, path: str) -> Any:
    try:
        return attrgetter(path)(owner)
    except AttributeError as error:
        raise UnlearningError(
            f"Lightning {lightning.__version__} has no {type(owner).__name__}.{path}, without which torch_unlearn "
            "cannot keep its guarantee. Install a version of Lightning that torch_unlearn supports."
        ) from error


def _set(owner: object, name: str, value: object) -> None:
    _get(owner, name)
    setattr(owner, name, value)


def refuse_other_lightning(*things: object) -> None:
    """Refuse objects of the package `pytorch_lightning`. It has classes of its own, which `lightning` does not know."""
    for kind in map(type, things):
        if any(base.__module__.startswith("pytorch_lightning.") for base in kind.__mro__):
            raise UnlearningError(
                f"{kind.__name__} comes from the package pytorch_lightning, whose classes do not work with those of "
                "lightning, which torch_unlearn uses. Replace `pytorch_lightning` by `lightning.pytorch` in every "
                "import, as in `import lightning.pytorch as pl`. The names are the same."
            )


def callbacks(trainer: Trainer) -> list[Callback]:
    """The Trainer's own list of callbacks."""
    found: list[Callback] = _get(trainer, "callbacks")
    return found


def training_data(trainer: Trainer) -> object:
    """The DataModule, model or loader that a fit takes its batches from."""
    return _get(trainer, "fit_loop._data_source.instance")


def attached_trainer(model: LightningModule) -> Trainer | None:
    trainer: Trainer | None = _get(model, "_trainer")
    return trainer


def start_method(trainer: Trainer) -> str:
    """How a `DDPStrategy` starts its processes."""
    return str(_get(trainer, "strategy._start_method"))


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """What `trainer.save_checkpoint` would write. Under `ddp` every rank must ask."""
    checkpoint: dict[str, Any] = _get(trainer, "_checkpoint_connector.dump_checkpoint")(False)
    return checkpoint


def allow_resuming(trainer: Trainer, allowed: bool) -> None:
    """Whether the next fit may resume from a file that Lightning finds by itself, as `ckpt_path=None` lets it."""
    connector = _get(trainer, "_checkpoint_connector")
    _set(connector, "_ckpt_path", None)
    _set(connector, "_user_managed", not allowed)


def clear_metrics(trainer: Trainer) -> None:
    _get(trainer, "_logger_connector.reset_metrics")()


def validates_by_clock(trainer: Trainer) -> bool:
    return _get(trainer, "_val_check_time_interval") is not None


def validate_by_steps(trainer: Trainer) -> None:
    _set(trainer, "_val_check_time_interval", None)


def validation_loaders(trainer: Trainer) -> Any:
    """What a fit is going to validate on, be it the DataModule's or the model's own."""
    return _get(trainer, "fit_loop.epoch_loop.val_loop._data_source").dataloader()


@contextmanager
def around_validation(trainer: Trainer, block: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """For the time being, run each validation of a fit inside a `block`, with all its hooks."""
    loop = _get(trainer, "fit_loop.epoch_loop.val_loop")
    run = _get(loop, "run")

    def inside() -> Any:
        with block():
            return run()

    loop.run = inside
    try:
        yield
    finally:
        del loop.run


def validation_metrics(trainer: Trainer) -> set[str]:
    """The names that the validation of a fit has logged."""
    results = _get(trainer, "fit_loop.epoch_loop.val_loop._results")
    return {_get(metric, "meta.name") for metric in results.values()}


def resume_path(trainer: Trainer) -> Any:
    """The checkpoint that a starting fit is going to load. During `setup`, only Lightning's call stack has it."""
    run = _get(Trainer, "_run.__code__")
    calls = (frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code is run)
    arguments = next((call for call in calls if call["self"] is trainer), {})
    return _get(SimpleNamespace(**arguments), "ckpt_path")


def continue_batches(trainer: Trainer) -> None:
    """Have a resumed fit go on with the next batch of its epoch. Lightning would go on with the first of epoch 0."""
    fetcher = _get(trainer, "fit_loop._data_fetcher")

    def remaining() -> Iterator[Any]:
        # This runs when the first batch is due. Only then has Lightning set the epoch and counted what is done.
        yield from islice(_get(fetcher, "combined_loader"), _get(fetcher, "fetched"), None)

    _set(fetcher, "iterator", remaining())


def attach_data(trainer: Trainer, model: LightningModule, data: LightningDataModule) -> None:
    """Connect a Trainer, a model and its data, as a fit does."""
    _get(trainer, "_data_connector.attach_data")(model, datamodule=data)
    trainer.strategy.connect(model)


def without_compile_wrapper(model: Any) -> Any:
    """The LightningModule in what `torch.compile` returned, with compiled steps, as a Trainer would take it."""
    return from_compiled(model) if isinstance(getattr(model, "_orig_mod", None), LightningModule) else model


def drop_compiled_steps(model: LightningModule) -> None:
    """Give a copy of a compiled model its own methods back. The compiled ones still call the original."""
    if _get(model, "_compiler_ctx") is not None:
        for name in ("forward", "training_step", "validation_step", "test_step", "predict_step"):
            vars(model).pop(name, None)
        _set(model, "_compiler_ctx", None)
    for module in model.modules():
        vars(module).pop("_compiled_call_impl", None)
        if (inner := dict(module.named_children()).get("_orig_mod")) is not None:
            vars(module)["forward"] = inner


def before_transfer(model: LightningModule, batch: Any) -> Any:
    """A batch after the model's or the DataModule's `on_before_batch_transfer`."""
    return _get(model, "_on_before_batch_transfer")(batch)


def tracking_uris(trainer: Trainer) -> list[str]:
    """The MLflow stores that a Trainer logs to."""
    return [_get(logger, "_tracking_uri") for logger in trainer.loggers if isinstance(logger, MLFlowLogger)]


def may_copy_checkpoints(logger: Logger) -> bool:
    """Whether a logger may copy each checkpoint to where no search finds it."""
    if isinstance(logger, MLFlowLogger):
        return False
    if type(logger).after_save_checkpoint in (Logger.after_save_checkpoint, TensorBoardLogger.after_save_checkpoint):
        return False
    switches = [getattr(logger, name) for name in _UPLOAD_SWITCHES if hasattr(logger, name)]
    return not switches or any(switches)
