"""A retraining, a verification, an audit and an export are the fit that they stand for."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from safetensors.torch import load_file, save_file
from torch import nn

from tests import helpers as h
from tests.lightning import kit
from tests.lightning.test_validation import VALIDATION
from torch_unlearn import (
    PendingError,
    UnlearningError,
    audit_checkpoint,
    export_checkpoint,
    unlearn_checkpoint,
    verify_checkpoint,
)

INPUTS = h.blobs(5, 3)[0]
READERS = {
    "by name": lambda trainer: h.weights("ranked/best.ckpt"),
    "mapped": lambda trainer: torch.load(Path("ranked/best.ckpt"), mmap=True)["state_dict"],
    "by path": lambda trainer: h.weights(trainer.checkpoint_callback.best_model_path),
    "copied": lambda trainer: h.weights(shutil.copy("ranked/best.ckpt", "copy.ckpt")),
    "by the plugin": lambda trainer: trainer.strategy.checkpoint_io.load_checkpoint("ranked/best.ckpt")["state_dict"],
}


def ranking(*more, **options):
    def callbacks():
        return [ModelCheckpoint("ranked", "best", monitor="val_loss"), *(make() for make in more)]

    return kit.builder(**{"callbacks": callbacks, "val_dataset": VALIDATION, "options": {"max_epochs": 5}} | options)


def on_train_end(action):
    return lambda: LambdaCallback(on_train_end=action)


def fresh_best(ids):
    saver = ModelCheckpoint("fresh", monitor="val_loss")
    last = kit.fresh(ids, callbacks=lambda: [saver], val_dataset=VALIDATION, options={"max_epochs": 5})
    best = h.weights(saver.best_model_path)
    assert not h.same(last, best)
    return best


@pytest.mark.parametrize("read", READERS)
def test_a_hook_that_reloads_the_best_file_gets_the_new_one(read):
    build = ranking(on_train_end(lambda trainer, model: model.load_state_dict(READERS[read](trainer))))
    _, model, data = kit.train(build)
    assert data.unlearn(data.queried_ids[:3]).done
    before = h.contents()
    assert verify_checkpoint(kit.PATH, build) and h.contents() == before
    assert h.same(model, best := fresh_best(data.queried_ids)) and h.same(h.weights(kit.PATH), best)


def test_a_hook_that_goes_on_from_its_own_file_if_there_is_one_finds_none():
    class Resumes(h.Net):
        def on_train_epoch_start(self):
            if self.current_epoch == 1 and Path("run/own.safetensors").exists():
                self.load_state_dict(load_file("run/own.safetensors"))

        def on_train_end(self):
            save_file(self.state_dict(), "run/own.safetensors")

    _, model, data = kit.train(kit.builder(Resumes))
    assert data.unlearn(data.queried_ids[0]).done
    assert h.same(model, kit.fresh(data.queried_ids)) and h.same(load_file("run/own.safetensors"), model)


def test_a_verification_cannot_be_passed_by_loading_the_checkpoint():
    kit.train(kit.builder())
    with pytest.raises(FileNotFoundError, match="may not read"):
        cheat = on_train_end(lambda _, model: model.load_state_dict(h.weights(kit.PATH)))
        verify_checkpoint(kit.PATH, kit.builder(callbacks=lambda: [cheat()]))


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_end", "on_fit_end"])
def test_old_weights_that_come_back_by_another_way_leave_the_request_pending(hook):
    kept = {}

    def go_back(trainer, model):
        if kept and trainer.global_step:
            model.layers[0].load_state_dict(kept)

    _, model, data = kit.train(kit.builder(callbacks=lambda: [LambdaCallback(**{hook: go_back})]))
    kept.update(h.copy_state(model.layers[0]))
    before = Path(kit.PATH).read_bytes()
    for request in (data.queried_ids[0], []):
        with pytest.raises(PendingError, match=r"'layers\.0\.bias', 'layers\.0\.weight' of a model"):
            data.unlearn(request)
    assert Path(kit.PATH).read_bytes() == before
    kept.clear()
    assert data.unlearn([]).done and h.same(h.weights(kit.PATH), kit.fresh(data.queried_ids))


def test_weights_that_training_itself_gives_again_are_no_fault():
    def savers():
        return [ModelCheckpoint("steps", every_n_train_steps=1, save_top_k=-1)]

    _, model, data = kit.train(kit.builder(callbacks=savers, options={"max_steps": 1}))
    before = h.copy_state(model)
    undrawn = next(id_ for id_ in data.queried_ids if not (model.seen[0] == h.blobs()[0][id_]).all(1).any())
    assert data.unlearn(undrawn).done and h.same(model, before)
    _, _, data = kit.train(
        kit.builder(callbacks=lambda: [EMAWeightAveraging()], root="b", val_dataset=VALIDATION), "b/m"
    )
    assert data.unlearn(ids="val/0").done


class Busy(Callback):
    """Writes, renames and deletes files, as projects do."""

    def on_train_end(self, trainer, model):
        Path("out/deep").mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), "out/weights.tmp")
        os.replace("out/weights.tmp", "out/weights.pt")  # noqa: PTH105
        np.save("out/deep/bias.npy", model.layers[0].bias.numpy(force=True))
        torch.jit.save(torch.jit.script(model.layers), "out/traced.pt")
        with Path("out/log.txt").open("a") as log:
            log.write("trained\n")
        Path("out/todo.txt").unlink(missing_ok=True)
        shutil.rmtree("out/cache", ignore_errors=True)
        Path("out/cache").mkdir()
        assert not list(Path("out/cache").iterdir()) and not Path("out/cache/kept.txt").exists()
        assert h.same(torch.load("out/weights.pt"), model) and not Path("out/todo.txt").exists()
        assert Path("out/log.txt").read_text().endswith("trained\n")


def test_a_verification_and_an_audit_change_none_of_the_users_files():
    kit.train(build := kit.builder(callbacks=lambda: [Busy()]))
    for name in ("todo.txt", "cache/kept.txt"):
        Path("out", name).write_text("mine")
    before, functions = h.contents("out"), (open, os.stat, torch.save)
    assert verify_checkpoint(kit.PATH, build)
    audit_checkpoint(kit.PATH, build, references=4)
    assert h.contents("out") == before and (open, os.stat, torch.save) == functions


def test_other_threads_see_the_files_as_they_are_during_a_replay():
    def in_thread(*_):
        (thread := threading.Thread(target=lambda: Path("seen").write_text(str(Path(kit.PATH).exists())))).start()
        thread.join()

    kit.train(build := kit.builder(callbacks=lambda: [on_train_end(in_thread)()]))
    assert verify_checkpoint(kit.PATH, build) and Path("seen").read_text() == "True"


@pytest.mark.parametrize("way", ["live", "file", "reselect"])
def test_a_model_that_was_saved_with_the_best_weights_stays_the_best_epoch(way):
    trainer, model, data = kit.train(build := ranking())
    trainer.validate(datamodule=data, ckpt_path="best", verbose=False)
    trainer.save_checkpoint("run/final.ckpt")
    export_checkpoint("run/final.ckpt", "run/final.safetensors")
    assert verify_checkpoint("run/final.ckpt", build)
    left = data.queried_ids[3:]
    for erased in [data.queried_ids[:2], data.queried_ids[2:3]]:
        assert (unlearn_checkpoint(kit.PATH, erased, build) if way == "file" else data.unlearn(erased)).done
    if way == "reselect":
        data.reselect()
    best = h.weights("ranked/best.ckpt") if way == "reselect" else fresh_best(left)
    assert h.same(h.weights("run/final.ckpt"), best) and h.same(load_file("run/final.safetensors"), best)
    assert not h.same(h.weights(kit.PATH), best) and (way == "file" or h.same(model, best))
    assert verify_checkpoint("run/final.ckpt", build)


def test_a_best_epoch_that_is_also_the_last_is_saved_as_what_was_loaded():
    trainer, _, data = kit.train(ranking(options={"max_epochs": 1}))
    trainer.validate(datamodule=data, ckpt_path="best", verbose=False)
    for _ in range(2):
        trainer.save_checkpoint("run/final.ckpt")
        kinds = [torch.load(path)["torch_unlearn"]["weights"] for path in (kit.PATH, "run/final.ckpt")]
        assert kinds == ["last", "best"] and data.unlearn(data.queried_ids[0]).done


def test_a_model_that_was_changed_after_its_fit_is_not_silently_replaced():
    trainer, model, data = kit.train(build := kit.builder())
    model.layers[0].weight.data[:8] = 0
    trainer.save_checkpoint("run/pruned.ckpt")
    export_checkpoint("run/pruned.ckpt", "run/pruned.safetensors")
    with pytest.raises(UnlearningError, match="changed after the fit"):
        verify_checkpoint("run/pruned.ckpt", build)
    with pytest.warns(UserWarning, match="pending"):
        receipt = data.unlearn(data.queried_ids[0])
    assert sum("weights were changed after the fit" in reason for reason in receipt.pending) == 2
    model.layers[0].weight.data[:8] = 0
    trainer.save_checkpoint("run/pruned.ckpt")
    export_checkpoint("run/pruned.ckpt", "run/pruned.safetensors")
    assert data.unlearn([]).done and not h.weights("run/pruned.ckpt")["layers.0.weight"][:8].any()


class Projects(h.Net):
    def __init__(self):
        super().__init__()
        self.projection = torch.randn(8, 8)

    def forward(self, inputs):
        return self.layers(inputs @ self.projection)


class Tempered(h.Net):
    temperature = 1.0

    def forward(self, inputs):
        return self.layers(inputs) / self.temperature

    def on_train_end(self):
        self.temperature = 1 + float(self.seen[0].std())


def test_a_fit_that_does_not_repeat_itself_cannot_be_compared():
    kit.train(build := kit.builder(Projects))
    with pytest.raises(UnlearningError, match=r"cannot compare.*two fresh fits differ"):
        verify_checkpoint(kit.PATH, build)


def other_activation():
    model = h.Net()
    model.layers[2] = nn.Tanh()
    return model


@pytest.mark.parametrize(
    ("trained", "rebuilt"), [(Projects, Projects), (Tempered, Tempered), (h.Net, other_activation)]
)
def test_an_export_that_is_not_the_trained_model_is_refused(trained, rebuilt):
    kit.train(kit.builder(trained))
    with pytest.raises(UnlearningError, match="does not compute what the trained model did"):
        export_checkpoint(kit.PATH, "run/model.pt2", kit.builder(rebuilt))
    assert not Path("run/model.pt2").exists()


def test_saving_leaves_no_trace_in_a_model_whose_forward_keeps_state():
    class Counts(h.Net):
        def __init__(self):
            super().__init__()
            self.calls, self.shapes = 0, []
            self.register_buffer("total", torch.zeros(()))

        def forward(self, inputs):
            self.calls += 1
            self.shapes.append(inputs.shape)
            self.total += 1
            return self.layers(inputs)

    _, model, _ = kit.train(kit.builder(Counts))
    assert model.calls == len(model.shapes) == model.total == 6 and model.layers.training
    assert torch.load(kit.PATH)["torch_unlearn_outputs"]["outputs"][0].shape == (3,)


def test_a_layer_that_a_callback_adds_in_its_setup_is_exported():
    def adds():
        return [LambdaCallback(setup=lambda _, model, stage: model.layers.append(nn.Linear(3, 3)))]

    _, model, data = kit.train(build := kit.builder(callbacks=adds))
    export_checkpoint(kit.PATH, "run/model.pt2", build)
    assert data.unlearn(data.queried_ids[0]).done
    assert torch.allclose(torch.export.load("run/model.pt2").module()(INPUTS), model.eval()(INPUTS), atol=1e-6)


class Reads(h.Net):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 8, padding_idx=0)

    def forward(self, **inputs):
        return self.layers((self.words(inputs["input_ids"]) * inputs["mask"][..., None]).sum(1))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(input_ids=batch[0], mask=batch[0] > 0), batch[1])

    @property
    def example_input_array(self):
        return {"input_ids": torch.ones(2, 4, dtype=torch.long), "mask": torch.ones(2, 4, dtype=torch.long)}


def padded(rows):
    return nn.utils.rnn.pad_sequence([tokens for tokens, _ in rows], True), torch.tensor([label for _, label in rows])


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_export_takes_texts_of_any_length_by_keyword_also_after_a_request(suffix):
    import onnxruntime

    texts = [(torch.arange(2 + number % 8) + number % 20 + 1, number % 3) for number in range(120)]
    _, model, data = kit.train(build := kit.builder(Reads, rows=texts, collate_fn=padded))
    path = export_checkpoint(kit.PATH, f"run/model{suffix}", build)
    assert data.unlearn(data.queried_ids[0]).done
    for shape in ((1, 1), (3, 2), (2, 40)):
        inputs = {"input_ids": torch.randint(1, 30, shape), "mask": torch.ones(shape, dtype=torch.long)}
        if suffix == ".pt2":
            scores = torch.export.load(path).module()(**inputs)
        else:
            (scores,) = onnxruntime.InferenceSession(path).run(None, {name: x.numpy() for name, x in inputs.items()})
        assert torch.allclose(torch.as_tensor(scores), model.eval()(**inputs), atol=1e-4)


def test_an_export_takes_the_mask_that_the_model_was_trained_with():
    class Masked(Reads):
        example_input_array = None

        def forward(self, input_ids, mask=None):
            return super().forward(input_ids=input_ids, mask=torch.ones_like(input_ids) if mask is None else mask)

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self(batch["input_ids"], batch["mask"]), batch["labels"])

    mask = torch.tensor([1, 1, 1, 0])
    rows = [{"input_ids": torch.tensor([n % 29, n // 29, 5, 7]), "mask": mask, "labels": n % 3} for n in range(120)]
    _, model, _ = kit.train(build := kit.builder(Masked, rows=rows))
    served = torch.export.load(export_checkpoint(kit.PATH, "run/model.pt2", build)).module()
    inputs = {"input_ids": rows[9]["input_ids"][None], "mask": mask[None]}
    assert torch.allclose(served(**inputs), model.eval()(**inputs), atol=1e-5)


def test_an_export_says_where_torch_has_bounded_the_length():
    class Windowed(Reads):
        def forward(self, **inputs):
            return super().forward(**inputs) * (1 if inputs["input_ids"].shape[1] <= 20 else 2)

    texts = [(torch.arange(2 + number % 8) + number % 20 + 1, number % 3) for number in range(120)]
    kit.train(build := kit.builder(Windowed, rows=texts, collate_fn=padded))
    with pytest.warns(UserWarning, match="lengths up to 20 only"):
        export_checkpoint(kit.PATH, "run/model.pt2", build)


class Unusual(h.Net):
    """It has lazy buffers and a sparse one, and asks for its loader in a hook."""

    def __init__(self):
        super().__init__()
        self.layers[1] = nn.LazyBatchNorm1d()
        self.register_buffer("links", (torch.eye(8) / 2).to_sparse())

    def forward(self, inputs):
        return self.layers(torch.sparse.mm(self.links, inputs.T).T)

    def on_train_start(self):
        self.steps = len(self.trainer.datamodule.train_dataloader())


def test_lazy_and_sparse_buffers_and_a_second_look_at_the_loader_are_replayed():
    _, model, data = kit.train(build := kit.builder(Unusual))
    assert data.unlearn(data.queried_ids[0]).done and verify_checkpoint(kit.PATH, build) and model.steps == 3
    assert h.same(model.layers, kit.fresh(data.queried_ids, Unusual).layers)
