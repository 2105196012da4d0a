"""Taking over a project's own DataModule, its imports and its compiled model."""

import copy
import pickle
from functools import partial

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data as td
from torch.utils.data import DataLoader

from tests import helpers as h
from torch_unlearn import (
    ImageClassifier,
    LinearProbe,
    SelectiveSampling,
    UnlearningDataModule,
    UnlearningError,
    export_checkpoint,
    unlearn_checkpoint,
    verify_checkpoint,
)

convert = UnlearningDataModule.from_datamodule
OWNERS = [f"person{index // 4}" for index in range(120)]
ROWS = h.vectors()


def doubled(rows):
    inputs, labels = td.default_collate(rows)
    return 2 * inputs, labels


class Own(L.LightningDataModule):
    """Splits without a generator, and has a second validation set of other people, with its own collation."""

    num_classes = 3

    def setup(self, stage):
        if stage == "fit":
            self.whole, self.abroad = h.vectors(), h.vectors(12, 1)
            self.whole.owners, self.abroad.owners = OWNERS, ["ann"] * 5 + ["bob"] * 7
            self.train, self.val = td.random_split(self.whole, [100, 20])
        if stage == "test":
            self.test = h.vectors(6, 2)
            self.test.owners = ["ann"] * 2 + ["cy"] * 4

    def train_dataloader(self):
        return DataLoader(self.train, 8, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return {"home": DataLoader(self.val, 50), "abroad": DataLoader(self.abroad, 4, collate_fn=doubled)}

    def test_dataloader(self):
        return [DataLoader(self.test, 9), DataLoader(self.test, 9, collate_fn=doubled)]


class Net(h.Net):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        super().validation_step(batch, batch_idx)


def with_loader(loader):
    return type("Simple", (L.LightningDataModule,), {"train_dataloader": lambda self: loader})()


def inputs_of(loader):
    return torch.cat([inputs for inputs, _ in loader])


def test_a_converted_datamodule_trains_as_one_that_is_made_by_hand():
    loader = DataLoader(ROWS, 5, shuffle=True, drop_last=True, collate_fn=doubled)
    h.trainer().fit(model := h.Net(), convert(with_loader(loader)))
    assert h.same(model, h.fit(h.Net(), root="by-hand", batch_size=5, drop_last=True, collate_fn=doubled)[1])


def test_the_loaders_settings_are_taken_over_unless_they_are_given():
    own = with_loader(DataLoader(ROWS, 7, num_workers=1, persistent_workers=True, prefetch_factor=3))
    data = convert(own)
    assert (data.batch_size, data.num_workers, data.shuffle, data.balance) == (7, 1, False, False)
    assert data.loader_options["persistent_workers"] and data.loader_options["prefetch_factor"] == 3
    h.trainer().fit(h.Net(), data := convert(own, num_workers=0, batch_size=12))
    assert [len(labels) for _, labels in data.train_dataloader()] == [12, 12]


def test_samplers_become_a_subset_a_shuffle_or_balance():
    subset = convert(with_loader(DataLoader(ROWS, 4, sampler=td.SubsetRandomSampler([5, 9, 2]))), subjects=OWNERS)
    assert subset.shuffle and subset.source.dataset_ids.subjects == ["person1", "person2", "person0"]
    assert not convert(with_loader(DataLoader(ROWS, 4, sampler=td.DistributedSampler(ROWS, 2, 0, False)))).shuffle
    weighted = with_loader(DataLoader(ROWS, 4, sampler=td.WeightedRandomSampler(torch.ones(120), 120)))
    assert convert(weighted).balance and not convert(weighted, balance=False).balance


def test_the_order_of_subjects_for_a_shuffled_whole_is_known_or_asked():
    order = list(range(120))[::-1]
    sampled = convert(with_loader(DataLoader(ROWS, 4, sampler=td.SubsetRandomSampler(order))), subjects=OWNERS)
    assert sampled.source.dataset_ids.subjects == OWNERS[::-1]
    whole = td.TensorDataset(*h.blobs())
    own, whole.owners = with_loader(DataLoader(td.Subset(whole, order), 4)), OWNERS
    with pytest.raises(UnlearningError, match="not known which order `subjects` has"):
        convert(own, subjects=OWNERS)
    assert convert(own, subjects="owners").source.dataset_ids.subjects == OWNERS[::-1]


@pytest.mark.parametrize("subjects", [OWNERS, "owners"])
def test_subjects_of_the_whole_dataset_follow_a_split_that_is_always_the_same(subjects):
    torch.manual_seed(1)
    state, data = torch.get_rng_state(), convert(Own(), subjects=subjects)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(2)
    again = convert(Own())
    assert data.source.dataset_ids.subjects == [OWNERS[index] for index in again.train.indices]
    assert data.held_out["val"].dataset_ids.subjects == [OWNERS[index] for index in again.val.indices]


def test_every_validation_set_steers_and_every_loader_leaves_erased_people_out():
    def build():
        steering = ModelCheckpoint(monitor="val_loss/dataloader_idx_1")
        return h.trainer(callbacks=[steering]), Net(), convert(Own(), subjects="owners")

    trainer, model, data = build()
    trainer.fit(model, data)
    assert len(data.run.record.validation.ids) == 20 + 12
    assert data.unlearn(subjects=["ann"]).retrained
    validation, (plain, collated) = data.val_dataloader(), data.test_dataloader()
    assert [len(labels) for _, labels in validation["abroad"]] == [4, 3]
    assert torch.equal(inputs_of(validation["abroad"]), 2 * data.abroad.tensors[0][5:])
    assert torch.equal(inputs_of(validation["home"]), data.whole.tensors[0][data.val.indices])
    assert torch.equal(inputs_of(plain), data.test.tensors[0][2:])
    assert torch.equal(inputs_of(collated), 2 * inputs_of(plain))
    assert verify_checkpoint(trainer.checkpoint_callback.best_model_path, build)


def test_one_validation_set_may_lose_all_its_examples():
    trainer = h.trainer(callbacks=[ModelCheckpoint(monitor="val_loss/dataloader_idx_0")])
    trainer.fit(Net(), data := convert(Own(), subjects="owners"))
    assert data.unlearn(subjects=["ann", "bob"]).done and len(data.run.record.validation.ids) == 20


@pytest.mark.parametrize("make", [lambda: LinearProbe(torch.nn.Flatten()), lambda: ImageClassifier(3, channels=1)])
def test_the_librarys_models_score_each_loader_apart(make):
    torch.manual_seed(0)
    inputs, labels = h.blobs(31, 1)
    inputs, rows = inputs.view(-1, 1, 2, 4), [(row.view(1, 2, 4), label) for row, label in ROWS]
    sets = [DataLoader(td.TensorDataset(inputs, (labels + shift) % 3), 8) for shift in (0, 1)]
    trainer, model, data = h.fit(make(), rows, test_dataset=sets, val_dataset=sets)
    right, wrong = trainer.test(model, data, verbose=False)
    expected = [(model.eval()(inputs).argmax(1) == (labels + shift) % 3).float().mean().item() for shift in (0, 1)]
    assert [right["test_acc/dataloader_idx_0"], wrong["test_acc/dataloader_idx_1"]] == pytest.approx(expected)
    assert expected[0] != expected[1]


@pytest.mark.parametrize(
    ("second", "subjects", "message"),
    [
        (td.Subset(ROWS, [3]), [["ann"] * 4, ["bob"]], "also in the training set"),
        (h.vectors(1, 2), [["ann"] * 4, None], "val_subjects"),
    ],
)
def test_a_second_validation_set_is_checked_like_the_first(second, subjects, message):
    sets = [DataLoader(h.vectors(4, 1)), DataLoader(second)]
    steering = [ModelCheckpoint(monitor="val_loss/dataloader_idx_0")]
    with pytest.raises(UnlearningError, match=message):
        h.fit(Net(), ROWS, callbacks=steering, subjects=OWNERS, val_dataset=sets, val_subjects=subjects)


def test_hooks_attributes_and_predictions_are_the_projects_own():
    class Hooked(Own):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return (batch[0] * 0 + self.trainer.training, batch[1])

        def predict_dataloader(self):
            return DataLoader(h.vectors(3), batch_size=2)

    trainer, model, data = h.trainer(), Net(), convert(Hooked())
    trainer.fit(model, data)
    assert torch.cat(model.seen).eq(1).all() and trainer.datamodule.num_classes == 3
    assert [len(batch) for batch in trainer.predict(model, data)] == [2, 1]
    assert not hasattr(data, "nothing")
    with pytest.raises(UnlearningError, match="reload_dataloaders_every_n_epochs"):
        h.trainer(reload_dataloaders_every_n_epochs=1).fit(Net(), convert(Own()))


def test_the_projects_datamodule_can_go_to_a_spawned_worker_without_the_trainer():
    h.trainer().fit(Net(), data := convert(Own()))
    assert data.own.trainer.max_epochs == 2 and pickle.loads(pickle.dumps(data.own)).trainer is None
    assert copy.deepcopy(data).num_classes == 3


class Prefetching(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Stream(td.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@pytest.mark.parametrize(
    ("loader", "name"),
    [
        (DataLoader(ROWS, batch_sampler=[[0, 1]]), "has a list, whose batches"),
        (DataLoader(ROWS, batch_size=None), "batch_size=None"),
        (DataLoader(ROWS, sampler=td.RandomSampler(ROWS, True)), "has a RandomSampler"),
        (Prefetching(ROWS), "a Prefetching, has an __iter__"),
        (DataLoader(Stream()), "is a Stream"),
        ([DataLoader(ROWS), DataLoader(ROWS)], "one DataLoader"),
    ],
)
def test_a_loader_that_cannot_be_carried_over_is_named(loader, name):
    with pytest.raises(UnlearningError, match=name):
        convert(with_loader(loader))


def test_all_problems_are_listed_at_once():
    class Stateful(Own):
        def val_dataloader(self):
            return DataLoader(self.val, sampler=td.WeightedRandomSampler(torch.ones(20), 5))

        def state_dict(self):
            return {"seen": 1}

    with pytest.raises(UnlearningError, match=r"(?s)val loader has a WeightedRandomSampler.*Stateful\.state_dict"):
        convert(Stateful())


def test_a_datamodule_that_needs_the_trainer_for_its_loaders_is_told_so():
    class Needy(Own):
        def train_dataloader(self):
            return DataLoader(self.train, 8 // self.trainer.world_size)

    with pytest.raises(UnlearningError, match=r"reads self\.trainer\.world_size"):
        convert(Needy())


def test_a_script_on_pytorch_lightning_is_told_which_import_to_change():
    import pytorch_lightning as pl

    class Old(pl.LightningModule):
        training_step, configure_optimizers = h.Net.training_step, h.Net.configure_optimizers

    def trainer():
        return pl.Trainer(callbacks=[SelectiveSampling()], **h.QUIET)

    h.saved(h.Net())
    for attempt in (
        lambda: trainer().fit(Old(), UnlearningDataModule(ROWS)),
        lambda: trainer().fit(Old(), datamodule=UnlearningDataModule(ROWS)),
        lambda: convert(pl.LightningDataModule()),
        lambda: verify_checkpoint("run/model.ckpt", lambda: (h.trainer(), Old(), UnlearningDataModule(ROWS))),
    ):
        with pytest.raises(UnlearningError, match=r"Replace `pytorch_lightning` by `lightning\.pytorch`"):
            attempt()


class Plain(h.Net):
    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])


def test_build_may_return_a_compiled_model():
    runs = []

    def counting(graph, _):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    def build():
        return h.trainer(), torch.compile(Plain(), backend=counting), UnlearningDataModule(ROWS, batch_size=8)

    trainer, model, data = build()
    trainer.fit(model, data)
    trainer.save_checkpoint("run/model.ckpt")
    data.unlearn(data.queried_indices[0])
    runs.clear()
    assert unlearn_checkpoint("run/model.ckpt", data.queried_indices[:1], build).retrained and runs
    assert verify_checkpoint("run/model.ckpt", build)
    survivors = data.queried_indices[1:]
    fresh = h.fit(Plain(), [ROWS[index] for index in survivors], "fresh", ids=survivors)[1]
    assert h.same(h.weights("run/model.ckpt"), fresh)


class Template(L.LightningDataModule):
    """Laid out as project templates are: saved arguments, two joined datasets split three ways, and empty hooks."""

    def __init__(self, sizes=(100, 12, 8), batch_size=8):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.classes, self.name, self.noise = ["cat", "dog", "eel"], "pets", torch.Generator().manual_seed(1)

    def setup(self, stage):
        first, second = td.TensorDataset(*ROWS[:90]), td.TensorDataset(*ROWS[90:])
        first.owners, second.owners = OWNERS[:90], OWNERS[90:]
        self.whole = first + second
        parts = td.random_split(self.whole, self.hparams.sizes, torch.Generator().manual_seed(7))
        self.data_train, self.data_val, self.data_test = parts
        self.splits_by_name = {"train": self.data_train, "val": self.data_val}

    def train_dataloader(self):
        return DataLoader(self.data_train, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.data_val, self.hparams.batch_size)

    def test_dataloader(self):
        return DataLoader(self.data_test, self.hparams.batch_size)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + self.trainer.training * torch.randn(batch[0].shape, generator=self.noise), batch[1]

    def state_dict(self):
        return {}


class Configured(L.LightningModule):
    """Its network and its optimizer are arguments, which it saves, and it compiles the network in `setup`."""

    def __init__(self, net, optimizer, compile):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net

    def setup(self, stage):
        if self.hparams.compile and stage == "fit":
            self.net = torch.compile(self.net, backend="eager")

    def forward(self, inputs):
        return self.net(inputs)

    training_step, validation_step = Plain.training_step, h.Net.validation_step
    test_step = validation_step

    def configure_optimizers(self):
        return self.hparams.optimizer(params=self.trainer.model.parameters())


@pytest.mark.parametrize(("subjects", "compile"), [(OWNERS, False), ("owners", True)])
def test_a_project_from_a_template_needs_only_the_three_lines(subjects, compile):
    def build():
        model = Configured(h.Net().layers, partial(torch.optim.Adam, lr=0.05), compile)
        saver = ModelCheckpoint("run", "epoch_{epoch}", monitor="val_loss", save_last=True)
        return h.trainer(callbacks=[saver]), model, convert(Template(), subjects=subjects)

    trainer, model, data = build()
    trainer.fit(model, data)
    trainer.test(model, data, ckpt_path=trainer.checkpoint_callback.best_model_path)
    export_checkpoint("run/last.ckpt", "run/model.pt2", build)
    assert data.unlearn(subjects=data.queried_subjects[0]).done and verify_checkpoint("run/last.ckpt", build)
    assert unlearn_checkpoint("run/last.ckpt", subjects=data.queried_subjects[0], build=build).retrained
    assert verify_checkpoint("run/last.ckpt", build)
    assert torch.load("run/last.ckpt", weights_only=True)["hyper_parameters"] == {"compile": compile}
    assert data.source.dataset_ids.subjects == [OWNERS[index] for index in data.data_train.indices]


def test_the_projects_own_names_give_its_own_values_and_during_a_fit_the_core():
    class Looks(h.Net):
        def on_train_epoch_end(self):
            own = self.trainer.datamodule
            sets = own.data_train, own.whole, own.splits_by_name["train"], own.own.train_dataloader().dataset
            self.found = [sorted(float(row[0][0]) for row in dataset) for dataset in sets]
            self.about = own.classes, own.name, own.hparams.batch_size, len(own.data_val)
            self.first = own.data_train.dataset[own.data_train.indices[0]][0]

    h.trainer().fit(model := Looks(), data := convert(Template(), subjects=OWNERS))
    data.unlearn(data.queried_indices[0])
    core = [data.data_train.indices[index] for index in data.queried_indices]
    assert len(core) == 23 and model.found == [sorted(ROWS.tensors[0][core, 0].tolist())] * 4
    assert model.about == (["cat", "dog", "eel"], "pets", 8, 12) and len(data.data_train) == 100
    assert torch.equal(model.first, ROWS[core[0]][0])


def test_a_name_for_what_the_training_loader_wraps_cannot_be_read_in_a_fit():
    class Wraps(Template):
        def train_dataloader(self):
            return DataLoader(h.Watched(self.data_train), 8)

    class Looks(h.Net):
        def on_train_start(self):
            self.validation_rows = list(self.trainer.datamodule.data_val)
            self.bank = list(self.trainer.datamodule.data_train)

    with pytest.raises(UnlearningError, match=r"Read trainer\.datamodule\.train_dataset"):
        h.trainer().fit(model := Looks(), convert(Wraps()))
    assert len(model.validation_rows) == 12


def test_a_subclass_gets_its_own_state_back_for_a_retraining():
    class Counting(UnlearningDataModule):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, batch_size=8, **options)
            self.earlier, self.file = [], open(__file__)  # noqa: PTH123, SIM115

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.earlier.append(batch[0].mean())
            return batch[0] + sum(self.earlier), batch[1]

    h.trainer().fit(model := h.Net(), data := Counting(ROWS))
    data.unlearn(data.queried_indices[0])
    left = data.queried_indices
    h.trainer("fresh").fit(fresh := h.Net(), other := Counting([ROWS[index] for index in left], ids=left))
    assert h.same(model, fresh) and len(data.earlier) == 6
    data.file.close(), other.file.close()
