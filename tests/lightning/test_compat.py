"""Every private attribute that the library uses, against the installed Lightning and torch."""

import ast
import contextlib
import copy
import inspect
from datetime import timedelta

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch import nn
from torch.utils.data import DataLoader

from tests import helpers as h
from torch_unlearn import UnlearningDataModule, UnlearningError
from torch_unlearn.lightning import _compat

LOADER = DataLoader(h.vectors(24), 8)
SOURCES = {path: ast.parse(path.read_text()) for path in (h.REPO / "torch_unlearn").rglob("*.py")}
MODULE_HOOKS = {"_apply", "_save_to_state_dict", "_load_from_state_dict"}
NAMED_TUPLES = {"_replace", "_fields", "_asdict"}


def plain(*callbacks, **options):
    return L.Trainer(callbacks=list(callbacks), **{**h.QUIET, "max_epochs": 1, **options})


def test_callbacks():
    trainer, seen = plain(), []
    _compat.callbacks(trainer).append(LambdaCallback(on_fit_start=lambda *_: seen.append(True)))
    trainer.fit(h.Net(), LOADER)
    assert seen == [True]


def test_without_compile_wrapper():
    model = h.Net()
    assert _compat.without_compile_wrapper(torch.compile(model, backend="eager")) is model
    assert "training_step" in vars(model) and _compat.without_compile_wrapper(model) is model


def test_training_data_and_attached_trainer():
    trainer, model = plain(), h.Net()
    assert _compat.attached_trainer(model) is None
    trainer.fit(model, LOADER)
    assert _compat.training_data(trainer) is LOADER and _compat.attached_trainer(model) is trainer


@pytest.mark.parametrize(("strategy", "method"), [("ddp", "popen"), ("ddp_spawn", "spawn")])
def test_start_method(strategy, method):
    assert _compat.start_method(plain(strategy=strategy, devices=2)) == method


def test_dump_checkpoint_and_clear_metrics():
    trainer, model = plain(), h.Net()
    trainer.fit(model, LOADER)
    trainer.save_checkpoint("model.ckpt")
    dumped = _compat.dump_checkpoint(trainer)
    assert dumped.keys() == torch.load("model.ckpt").keys() and h.same(dict(dumped["state_dict"]), model)
    assert "loss" in trainer.callback_metrics
    _compat.clear_metrics(trainer)
    assert not trainer.callback_metrics and not trainer.logged_metrics


@pytest.mark.parametrize("is_allowed", [False, True])
def test_allow_resuming_and_resume_path(is_allowed):
    def trainer(*more):
        return plain(ModelCheckpoint("saved", save_last=True), OnExceptionCheckpoint("saved"), *more)

    trainer().fit(h.Net(), LOADER)
    paths, model = [], h.Net()
    again = trainer(LambdaCallback(setup=lambda trainer, *_, **__: paths.append(_compat.resume_path(trainer))))
    _compat.allow_resuming(again, False)
    _compat.allow_resuming(again, is_allowed)
    again.fit(model, LOADER)
    assert len(model.seen) == (0 if is_allowed else 3)
    assert paths[0].endswith("last.ckpt") if is_allowed else paths == [None]


def test_validates_by_clock_and_validate_by_steps():
    trainer = plain(val_check_interval=timedelta(hours=1))
    assert _compat.validates_by_clock(trainer) and not _compat.validates_by_clock(plain())
    _compat.validate_by_steps(trainer)
    trainer.val_check_interval = 1.0
    trainer.fit(h.Net(), LOADER, LOADER)
    assert "val_loss" in trainer.callback_metrics


def test_validation_metrics():
    names = []
    watch = LambdaCallback(on_validation_end=lambda trainer, _: names.append(_compat.validation_metrics(trainer)))
    plain(watch).fit(h.Net(), LOADER, LOADER)
    assert names == [{"val_loss"}, {"val_loss"}]


def test_validation_loaders_and_around_validation():
    class Own(h.Net):
        def val_dataloader(self):
            return LOADER

        def on_validation_end(self):
            events.append("hook")

    @contextlib.contextmanager
    def block():
        events.append(_compat.validation_loaders(trainer))
        yield
        events.append("after")

    trainer, events = plain(num_sanity_val_steps=0), []
    with _compat.around_validation(trainer, block):
        trainer.fit(Own(), LOADER)
    assert events == [LOADER, "hook", "after"] and "run" not in vars(trainer.fit_loop.epoch_loop.val_loop)


def test_refuse_other_lightning():
    import pytorch_lightning

    _compat.refuse_other_lightning(plain(), h.Net())
    with pytest.raises(UnlearningError, match="Replace"):
        _compat.refuse_other_lightning(pytorch_lightning.Callback())


def test_continue_batches():
    straight, resumed = h.Net(), h.Net()
    plain(ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)).fit(straight, LOADER)
    go_on = LambdaCallback(on_train_start=lambda trainer, _: _compat.continue_batches(trainer))
    plain(go_on).fit(resumed, LOADER, ckpt_path="saved/step=1.ckpt")
    assert torch.equal(torch.cat(resumed.seen), torch.cat(straight.seen[1:]))


def test_attach_data_and_before_transfer():
    class Doubling(L.LightningDataModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return 2 * batch

    trainer, model, data = plain(), h.Net(), Doubling()
    _compat.attach_data(trainer, model, data)
    assert trainer.lightning_module is model and model.trainer is data.trainer is trainer
    assert _compat.before_transfer(model, 21) == 42


def test_drop_compiled_steps():
    model = _compat.without_compile_wrapper(torch.compile(h.Net().eval(), backend="eager"))
    twin, inputs = copy.deepcopy(model).requires_grad_(False), torch.ones(1, 8)
    _compat.drop_compiled_steps(twin)
    for parameter in twin.parameters():
        parameter.zero_()
    assert not twin(inputs).any() and model(inputs).any()


def test_may_copy_checkpoints():
    class Unknown(CSVLogger):
        def after_save_checkpoint(self, checkpoint_callback):
            pass

    # These loggers' packages need not be installed, so they are made without their constructors.
    assert not _compat.may_copy_checkpoints(CSVLogger("logs")) and _compat.may_copy_checkpoints(Unknown("logs"))
    assert not _compat.may_copy_checkpoints(object.__new__(TensorBoardLogger))
    logger = object.__new__(WandbLogger)
    assert "self._log_model = log_model" in inspect.getsource(WandbLogger) and _compat.may_copy_checkpoints(logger)
    for setting in (False, True, "all"):
        logger._log_model = setting
        assert _compat.may_copy_checkpoints(logger) == bool(setting)


def test_tracking_uris():
    (logger := object.__new__(MLFlowLogger))._tracking_uri = "sqlite:///mlflow.db"
    assert "self._tracking_uri = tracking_uri" in inspect.getsource(MLFlowLogger)
    assert _compat.tracking_uris(h.trainer(logger=[CSVLogger("logs"), logger])) == ["sqlite:///mlflow.db"]


def test_each_function_has_a_test():
    tests = " ".join(name for name in globals() if name.startswith("test_"))
    functions = [name for name, value in vars(_compat).items() if getattr(value, "__module__", "") == _compat.__name__]
    assert functions and [name for name in functions if not name.startswith("_") and name not in tests] == []


def test_a_renamed_attribute_fails_closed():
    trainer, model = h.trainer(callbacks=[ModelCheckpoint(monitor="val_loss")]), h.Net()
    del trainer._val_check_time_interval
    with pytest.raises(UnlearningError, match=r"has no Trainer\._val_check_time_interval"):
        trainer.fit(model, UnlearningDataModule(h.vectors(), h.vectors(9, 1)))
    assert h.same(model, h.Net())
    with pytest.raises(UnlearningError, match="Install a version"):
        _compat.validate_by_steps(trainer)
    assert not hasattr(trainer, "_val_check_time_interval")


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def foreign_names(tree):
    """The private names that a file reaches for, and does not define itself."""
    used, own = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                own.add(node.attr)
            case ast.Attribute():
                used.add(node.attr)
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                own.add(name)
            case ast.Call(func=ast.Name(id="getattr" | "setattr" | "hasattr" | "delattr" | "attrgetter")):
                texts = [part.value for part in node.args[:2] if isinstance(part, ast.Constant)]
                used.update(".".join(texts).split("."))
            case ast.ImportFrom(module=str(module)) if not module.startswith("torch_unlearn"):
                used.update(module.split("."), (alias.name for alias in node.names))
    return {name for name in used - own - NAMED_TUPLES if is_private(name)}


def test_no_other_file_touches_a_private_attribute():
    sample = "from torch import _C\ntrainer._a.b\nmodel._b = 1\ngetattr(x, '_c')\nself._d\nself._e = 1\nself._e"
    assert foreign_names(ast.parse(sample)) == {"_C", "_a", "_b", "_c", "_d"}
    found = {path.name: foreign_names(tree) for path, tree in SOURCES.items() if path.name != "_compat.py"}
    assert {name: private for name, private in found.items() if private} == {}


def test_no_class_overrides_a_private_name_but_the_extension_hooks_of_a_module():
    bases = (L.LightningModule(), L.LightningDataModule(), L.Callback())
    inherited = {name for base in bases for name in dir(base) if is_private(name)}
    overridden = set()
    for tree in SOURCES.values():
        for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.bases):
            overridden |= {node.name for node in kind.body if isinstance(node, ast.FunctionDef)}
            overridden |= {node.attr for node in ast.walk(kind) if isinstance(node, ast.Attribute)}
    assert overridden & inherited == MODULE_HOOKS


@pytest.mark.parametrize("hook", sorted(MODULE_HOOKS))
def test_torch_still_calls_the_extension_hook(hook):
    calls = []
    module = type("Spy", (nn.Module,), {hook: lambda *_, **__: calls.append(hook)})()
    parent = nn.Sequential(module).double()
    parent.load_state_dict(parent.state_dict())
    assert calls == [hook]
