"""Batches, optimizers, loss weights and hyperparameters: training sees the surviving core alone."""

import random

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from tests import helpers as h
from tests.lightning import kit
from torch_unlearn import (
    GeneralBBQ,
    KernelRidge,
    LinearProbe,
    Uniform,
    UnlearningDataModule,
    UnlearningError,
    unlearn_checkpoint,
    verify_checkpoint,
)

LABELS = kit.skewed().tensors[1]
COUNTS = LABELS.bincount()


def assert_refused_untouched(trainer, model, data, cause):
    before = h.copy_state(model)
    with pytest.raises(UnlearningError, match=cause):
        trainer.fit(model, data)
    assert trainer.global_step == 0 and h.same(before, model) and not any(".ckpt" in p.name for p in h.contents())


@pytest.mark.parametrize(
    "loader",
    [
        lambda own: DataLoader(h.vectors(), 8),
        lambda own: {"core": own, "more": DataLoader(h.vectors(), 8)},
        lambda own: DataLoader(own.dataset.rows.dataset, 8),
    ],
)
def test_a_foreign_training_loader_is_refused(loader):
    class Own(UnlearningDataModule):
        def train_dataloader(self):
            return loader(super().train_dataloader())

    assert_refused_untouched(h.trainer(), h.Net(), Own(h.vectors()), "own loader")


class Weighted(h.Net):
    def __init__(self, weight=None):
        super().__init__()
        self.loss = nn.CrossEntropyLoss(weight)

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch[0]), batch[1])


class WeightedInSetup(Weighted):
    def setup(self, stage):
        self.loss = nn.CrossEntropyLoss(1 / self.trainer.datamodule.class_counts)


class WeightedInPlace(Weighted):
    def __init__(self):
        super().__init__(torch.ones(3))

    def on_fit_start(self):
        self.loss.weight.copy_(1 / self.trainer.datamodule.class_counts)
        assert len(self.trainer.datamodule.train_dataset) == self.trainer.datamodule.class_counts.sum()


@pytest.mark.parametrize("kind", [WeightedInSetup, WeightedInPlace])
def test_class_counts_follow_the_core_live_and_from_a_file(kind):
    build = kit.builder(kind, rows=kit.skewed())
    _, model, data = kit.train(build)
    core = data.queried_ids
    data.unlearn(core[0])
    assert torch.equal(model.loss.weight, 1 / LABELS[core[1:]].bincount())
    assert unlearn_checkpoint(kit.PATH, core[1], build).done and verify_checkpoint(kit.PATH, build)
    assert h.same(h.weights(kit.PATH), kit.fresh(core[2:], kind, rows=kit.skewed()))


def test_a_resumed_model_counts_the_core_of_its_checkpoint():
    _, _, data = kit.train(kit.builder(WeightedInSetup, rows=kit.skewed()))
    core = data.queried_ids
    data.unlearn(core[:3])
    trainer, model, data = kit.builder(WeightedInSetup, rows=kit.skewed(), options={"max_epochs": 3})()
    trainer.fit(model, data, ckpt_path=kit.PATH)
    assert data.queried_ids == core[3:] and torch.equal(model.loss.weight, 1 / LABELS[core[3:]].bincount())
    data.unlearn(core[3])
    assert h.same(model, kit.fresh(core[4:], WeightedInSetup, rows=kit.skewed(), options={"max_epochs": 3}))


def holding(**values):
    model = h.Net()
    model.hparams.update(values)
    return model


class CountsEverything(h.Net):
    def setup(self, stage):
        self.weight = 1 / COUNTS


@pytest.mark.parametrize(
    ("model", "counts"),
    [
        (lambda: Weighted(120 / (3 * COUNTS)), COUNTS),
        (lambda: Weighted(COUNTS**-0.5), COUNTS),
        (CountsEverything, COUNTS),
        (lambda: holding(per_class=COUNTS.tolist()), COUNTS),
        (lambda: holding(pos_weight=83 / 37), torch.tensor([83, 37])),
    ],
)
def test_weights_counted_on_the_whole_set_are_refused(model, counts):
    assert_refused_untouched(*kit.builder(model, rows=kit.skewed(counts.tolist()))(), "class_counts")


def test_weights_that_still_count_erased_examples_are_refused():
    h.fit(dataset=kit.skewed())[2].unlearn([0, 1, 2, 70])
    with pytest.raises(UnlearningError, match="class_counts"):
        h.fit(Weighted(1 / COUNTS), kit.skewed())
    assert h.fit(Weighted(torch.tensor([1.0, 1.7, 3.4])), kit.skewed())[0].global_step == 6


@pytest.mark.parametrize(
    "value",
    [
        [(x, int(y)) for x, y in zip(*h.blobs(), strict=True)],
        {"prototypes": h.blobs()[0][[5, 50]]},
        h.blobs()[0][7].tolist(),
        h.blobs()[1].tolist(),
        kit.OWNERS[:20],
    ],
    ids=["rows", "some rows", "one row", "labels", "subjects"],
)
def test_examples_in_the_hyperparameters_are_refused(value):
    assert_refused_untouched(*kit.builder(lambda: holding(kept=value), subjects=kit.OWNERS)(), "hyperparameter kept")


def with_buffers():
    model = holding(mean=[0.5, 0.4, 0.3], classes=["cat", "dog", "eel"], name="small", betas=(0.9, 0.99), note=None)
    model.register_buffer("table", torch.linspace(0, 1, 120))
    model.register_buffer("nothing", torch.zeros(0))
    model.register_buffer("graph", torch.eye(3).to_sparse(), persistent=False)
    return model


@pytest.mark.parametrize(
    ("model", "counts"),
    [
        (lambda: Weighted(torch.tensor([1.0, 2.0, 5.0])), (64, 37, 19)),
        (lambda: Weighted(torch.ones(3)), (40, 40, 40)),
        (lambda: holding(milestones=[30, 60, 90]), (20, 40, 60)),
        (lambda: holding(weight_decay=0.05, dropout=0.05), (100, 5)),
        (with_buffers, (64, 37, 19)),
    ],
)
def test_ordinary_constants_are_accepted(model, counts):
    trainer, _, _ = kit.train(kit.builder(model, rows=kit.skewed(counts), subjects=kit.OWNERS[: sum(counts)]))
    assert trainer.global_step == 6


def optimized_outside(as_attribute=False):
    model = h.Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    # NumPy's numbers end up in the optimizer's state, where `weights_only=True` would refuse them.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: np.cos(epoch / 3))
    if as_attribute:
        model.__class__, model.given = Given, ([optimizer], [schedule])
    else:
        model.configure_optimizers = lambda: ([optimizer], [schedule])
    return model


class Given(h.Net):
    def configure_optimizers(self):
        return self.given


@pytest.mark.parametrize("as_attribute", [False, True])
def test_an_optimizer_and_a_schedule_from_outside_start_again(as_attribute):
    build = kit.builder(lambda: optimized_outside(as_attribute))
    _, model, data = kit.train(build)
    data.unlearn(data.queried_ids[0])
    assert h.same(model, kit.fresh(data.queried_ids, optimized_outside)) and not h.same(model, h.Net())
    assert verify_checkpoint(kit.PATH, build)
    h.trainer(max_epochs=3).fit(model, data, ckpt_path=kit.PATH)
    data.unlearn(data.queried_ids[0])
    assert h.same(model, kit.fresh(data.queried_ids, optimized_outside, root="longer", options={"max_epochs": 3}))


def test_an_optimizer_of_other_tensors_or_with_a_past_is_refused():
    trainer, model, data = kit.builder()()
    model.configure_optimizers = lambda: torch.optim.SGD(h.Net().parameters(), 0.1)
    assert_refused_untouched(trainer, model, data, "not the model's parameters")
    used = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(h.blobs()[0]).sum().backward()
    used.step()
    model.configure_optimizers = lambda: used
    assert_refused_untouched(h.trainer(), model, data, "already taken steps")


class Jitter:
    def __init__(self):
        self.numpy, self.python, self.torch = np.random.default_rng(), random.Random(), torch.Generator()

    def __call__(self, inputs):
        return inputs + self.numpy.random() + self.python.random() + torch.rand(8, generator=self.torch)


def test_a_transforms_own_generators_are_seeded():
    _, model, data = kit.train(kit.builder(train_transform=Jitter()))
    data.unlearn(data.queried_ids[0])
    assert h.same(model, kit.fresh(data.queried_ids, train_transform=Jitter()))
    assert len(torch.cat(model.seen).unique(dim=0)) == 2 * 23


class Uploading(CSVLogger):
    def after_save_checkpoint(self, checkpoint_callback):
        raise AssertionError("The checkpoint would have been copied.")


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (h.Net, lambda: {"logger": Uploading("logs")}, "log_model=False"),
        (h.Net, lambda: {"overfit_batches": 2}, "limit_train_batches"),
        (LinearProbe, lambda: {"callbacks": [EMAWeightAveraging()]}, "only copies it"),
    ],
)
def test_settings_that_no_request_could_honour_are_refused_before_any_reading(model, options, cause):
    rows = h.Watched(h.vectors())
    assert_refused_untouched(h.trainer(**options()), model(), UnlearningDataModule(rows), cause)
    assert not rows.reads


def test_a_probe_whose_sampler_has_an_oracle_forgets_from_its_file():
    options = {"sampler": GeneralBBQ(24, oracle=KernelRidge())}
    core = kit.train(kit.builder(LinearProbe, options=options))[2].queried_ids
    assert unlearn_checkpoint(kit.PATH, core[0]).done
    assert h.same(LinearProbe.load_from_checkpoint(kit.PATH), kit.fresh(core[1:], LinearProbe, options=options))


def test_a_used_trainer_is_refused_for_a_second_probe():
    trainer, first, _ = h.fit()
    with pytest.raises(UnlearningError, match="Make a new one"):
        trainer.fit(LinearProbe(), UnlearningDataModule(h.vectors(seed=1)))
    assert h.same(h.weights(trainer.checkpoint_callback.best_model_path), first)


INPUTS = h.blobs()[0]


class Rows(torch.utils.data.Dataset):
    def __init__(self, make, inner=None, transform=None):
        self.make, self.inner, self.transform = make, inner, transform

    def __len__(self):
        return 120

    def __getitem__(self, index):
        return self.make(self, index, random.randrange(120))


def noisy(inputs):
    return inputs + torch.rand(8)


BORROWING = {
    "triplet": Rows(lambda _, i, j: (INPUTS[i], INPUTS[j], INPUTS[j - 1])),
    "pair": Rows(lambda _, i, j: ((INPUTS[i], INPUTS[j]), i % 3)),
    "dict": Rows(lambda _, i, j: {"input": INPUTS[i], "positive": INPUTS[j], "label": i % 3}),
    "one reference": Rows(lambda _, i, j: (INPUTS[i], i % 3, INPUTS[0])),
    "texts": Rows(lambda _, i, j: (f"text {i}", f"text {j}", f"text {(j + 1) % 120}")),
    "mixup": Rows(lambda own, i, j: (own.transform(INPUTS[i]) + own.transform(INPUTS[j]), i % 3), transform=noisy),
    "augmented in its own way": Rows(lambda own, i, j: (noisy(own.inner[i]), i % 3, noisy(own.inner[j])), INPUTS),
    "stacked": Rows(lambda own, i, j: (own.inner[[i, j]].mean(0), i % 3), INPUTS),
    "wrapped": Rows(
        lambda own, i, j: (own.inner[i], own.inner[j]), Rows(lambda own, i, _: own.transform(INPUTS[i]), None, noisy)
    ),
}


@pytest.mark.parametrize("kind", BORROWING)
def test_a_row_that_holds_another_examples_input_is_refused(kind):
    assert_refused_untouched(*kit.builder(rows=BORROWING[kind], options={"sampler": Uniform(24)})(), "per_class")


@pytest.mark.parametrize(
    "rows",
    [
        Rows(lambda own, i, _: (own.transform(INPUTS[i]), i % 3, own.transform(INPUTS[i])), transform=noisy),
        Rows(lambda _, i, j: (INPUTS[i], i % 3, INPUTS[i], torch.zeros(8))),
        Rows(lambda _, i, j: (INPUTS[i] * (i > 2), i % 3, torch.zeros(8))),
        Rows(lambda own, i, _: (noisy(own.inner[i]), i % 3, noisy(own.inner[i, :])), INPUTS),
    ],
    ids=["two views", "its own input as a target", "a blank target like some blank inputs", "its own entry twice"],
)
def test_a_row_with_several_things_of_its_own_is_accepted(rows):
    assert kit.train(kit.builder(rows=rows))[0].global_step == 6


def test_a_vocabulary_of_the_training_texts_is_refused_and_a_list_of_classes_is_not():
    topics = [f"topic{number}" for number in range(12)]
    texts = [(f"Word{n % 11} {topics[n % 12]}{' ada@example.org' * (n == 7)}", topics[n % 12]) for n in range(120)]
    words = {word: place for place, word in enumerate({word for text, _ in texts for word in text.lower().split()})}
    assert_refused_untouched(*kit.builder(lambda: holding(vocabulary=words), rows=texts)(), "hyperparameter vocabulary")

    class Idle(h.Net):
        def training_step(self, batch, batch_idx):
            return self(INPUTS).mean()

    (model := Idle()).hparams.update(classes=topics, stop_words=["the", "a", "word1"])
    assert kit.train(kit.builder(lambda: model, rows=texts))[0].global_step == 6
