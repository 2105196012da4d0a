"""DataFrames and Hugging Face datasets."""

import datetime
import decimal
import io

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from sklearn.datasets import load_wine
from torch import nn
from torch.utils.data import Subset

from tests import helpers as h
from tests.targets import kit
from torch_unlearn import (
    BBQ,
    CoreSetClassifier,
    GeneralBBQ,
    LinearProbe,
    Uniform,
    UnlearningDataModule,
    UnlearningError,
    unlearn_checkpoint,
    verify_checkpoint,
)

WINE = load_wine(as_frame=True).frame


def test_the_units_of_a_column_do_not_matter():
    table, labels = WINE.drop(columns="target"), WINE["target"].to_numpy()
    other = table * 10.0 ** np.arange(-6, 7) + 50 * 10.0 ** np.arange(-6, 7)
    fits = [CoreSetClassifier().fit(rows[::2], labels[::2]) for rows in (table, other)]
    scaled = ((table - table[::2].mean()) / table[::2].std(ddof=0)).to_numpy()
    wanted = CoreSetClassifier().fit(scaled[::2], labels[::2])(scaled)
    assert torch.allclose(fits[0](table), wanted, atol=2e-3) and torch.allclose(fits[1](other), wanted, atol=2e-3)
    assert (wanted.argmax(1).numpy() == labels)[1::2].mean() > 0.95
    assert torch.equal(fits[0](table[table.columns[::-1]]), fits[0](table))
    cores = [CoreSetClassifier(GeneralBBQ(40)).fit(rows, labels).queried_ids for rows in (table, other)]
    assert len(set(cores[0]) & set(cores[1])) >= 38


def test_categories_dates_and_missing_values_are_learned_from():
    number = np.arange(200)
    towns = pd.Series(np.array(["Ely", "Rye", "Wye", None])[number % 4])
    dates = pd.Series(pd.date_range("2020-01-01", periods=200, tz="UTC"))
    counts = pd.Series(number, dtype="Int64").mask(number % 9 == 0)
    for column, labels in ((towns, number % 4), (dates, number // 100), (counts, number // 100)):
        table = pd.DataFrame({"column": column})
        predicted = CoreSetClassifier().fit(table, labels)(table).argmax(1).numpy()
        assert (predicted == labels)[column.notna() | (column is towns)].mean() > 0.95


def as_csv(table, **options):
    return pd.read_csv(io.StringIO(table.to_csv(index=False)), **options)


DAYS = [datetime.date(2024, 1, 1) + datetime.timedelta(number) for number in range(200)]
AMOUNTS = [decimal.Decimal(number + 1000) / 100 for number in range(200)]
SPANS = [datetime.timedelta(hours=number) for number in range(200)]


@pytest.mark.parametrize(
    ("values", "arrow_type", "plain"),
    [
        (DAYS, pa.date32(), pd.to_datetime(DAYS)),
        (AMOUNTS, pa.decimal128(6, 2), np.array(AMOUNTS, float)),
        (SPANS, pa.duration("s"), pd.to_timedelta(SPANS)),
    ],
)
def test_objects_and_arrow_types_are_read_as_their_plain_kin(values, arrow_type, plain):
    values, labels = [None, *values[1:]], np.arange(200) // 100
    plain = pd.DataFrame({"column": pd.Series(plain).mask(np.arange(200) == 0)})
    wanted = CoreSetClassifier().fit(plain, labels)(plain)
    for dtype in (object, pd.ArrowDtype(arrow_type)):
        table = pd.DataFrame({"column": pd.Series(values, dtype=dtype)})
        fitted = CoreSetClassifier().fit(table, labels)
        assert torch.equal(fitted(table), wanted) and torch.equal(fitted(as_csv(table)), wanted)


def shops(size=200):
    number = np.arange(size)
    columns = {"age": number % 50, "town": np.array(["Ely", "Rye"])[number % 2], "shop": pd.Categorical(number % 6)}
    return pd.DataFrame(columns | {"seen": pd.to_datetime(DAYS[:size]), "label": number % 3})


@pytest.mark.parametrize("column", ["age", "town", "shop", "seen"])
@pytest.mark.parametrize("blank", [None, " "])
def test_a_blank_changes_no_other_row_and_is_read_alike_alone(column, blank):
    h.saved(dataset=(table := shops()))
    model, odd = LinearProbe.load_from_checkpoint("run/model.ckpt"), table.astype({column: object})
    odd.loc[0, column] = None if column == "town" else blank
    scores = model(as_csv(odd))
    assert torch.equal(scores[1:], model(table)[1:]) and not torch.equal(scores[0], model(table)[0])
    assert torch.allclose(model(as_csv(odd[:1]))[0], scores[0], atol=1e-5)


@pytest.mark.parametrize(("column", "cell"), [("age", "41 years"), ("town", 7), ("shop", 2.5), ("seen", "01/02/2024")])
def test_a_cell_that_does_not_fit_its_column_is_refused_by_name(column, cell):
    _, model, _ = h.fit(dataset=(table := shops()))
    odd = table[:1].assign(**{column: cell})
    for use in (model, lambda other: UnlearningDataModule(table, other)):
        with pytest.raises(UnlearningError, match=f"column '{column}' must hold"):
            use(odd)


def test_numbers_that_were_read_as_texts_must_be_declared():
    table = as_csv(shops().astype({"age": object}).replace({"age": {7: " "}}))
    for fit in (UnlearningDataModule, lambda table: CoreSetClassifier().fit(table, table["label"])):
        with pytest.raises(UnlearningError, match="column 'age' holds texts"):
            fit(table)
        fit(table.astype({"age": "category"}))
        fit(table.assign(age=pd.to_numeric(table["age"], errors="coerce")))


def test_an_extension_is_read_as_the_first_table_was():
    new, states = shops(50).set_axis(range(200, 250)).assign(age=lambda table: table["age"] + 0.5), []
    retyped = new.assign(town=np.nan, shop=new["shop"].astype(float), seen=new["seen"].astype(str))
    for root, table in (("clean", new.assign(town=None)), ("retyped", retyped)):
        _, model, data = h.fit(dataset=shops(), root=root, budget=0.5)
        data.extend(table)
        states.append(model.state_dict())
    assert h.same(*states) and max(data.queried_ids) >= 200


@pytest.mark.parametrize(("first", "second"), [(int, str), (str, int)])
def test_an_extension_cannot_change_between_numbers_and_names(first, second):
    def week(seed, kind):
        return [(row, kind(int(label))) for row, label in h.vectors(seed=seed)]

    _, model, data = h.fit(dataset=week(0, first), budget=0.5)
    with pytest.raises(UnlearningError, match="not known which class"):
        data.extend(week(1, second))
    data.classes = ["0", "1", "2"]
    data.extend(week(1, second))
    inputs, labels = h.vectors().tensors
    assert (model(inputs).argmax(1) == labels).float().mean() > 0.6


def test_a_probe_on_a_table_forgets_from_its_checkpoint():
    table = WINE.assign(target=WINE["target"].map("xyz".__getitem__), owner=[f"p{n % 30}" for n in range(178)])
    train, test = table[::2].rename(index="row {}".format), table[1::2][table.columns[::-1]]
    trainer, model, data = kit.fit(LinearProbe(), train, GeneralBBQ(40), subjects="owner", test_dataset=test)
    assert trainer.test(model, data, verbose=False)[0]["test_acc"] > 0.95 and model.classes == ["x", "y", "z"]
    trainer.save_checkpoint("run/model.ckpt")
    person = data.queried_subjects[0]
    survivors = train.loc[data.queried_ids].query("owner != @person")
    assert unlearn_checkpoint("run/model.ckpt", subjects=[person]).done and verify_checkpoint("run/model.ckpt")

    fresh = kit.fit(LinearProbe(), survivors, GeneralBBQ(40), "fresh", subjects="owner")[1]
    loaded = LinearProbe.load_from_checkpoint("run/model.ckpt")
    assert h.same(loaded, fresh) and torch.equal(loaded(test), fresh(table[1::2]))
    assert loaded.state_dict()["head.column_mean"].tolist() == pytest.approx(survivors.iloc[:, :13].mean().tolist())
    stored = [id_ for id_, row in train.iterrows() if h.holders(row.iloc[:13].to_numpy(np.float32).tobytes(), "run")]
    assert set(stored) == set(survivors.index)
    assert person not in kit.fit(LinearProbe(), train[::-1], Uniform(1.0), subjects="owner")[2].queried_subjects


def test_a_probe_knows_its_columns_after_a_reselection():
    _, model, data = kit.fit(LinearProbe(), WINE[:150], Uniform(1.0))
    data.reselect(WINE[WINE.columns[::-1]], drop_missing=True)
    assert (model(WINE).argmax(1).numpy() == WINE["target"]).mean() > 0.98


def test_a_network_gets_the_chosen_columns_and_a_float_target():
    model = kit.Learner(nn.Linear(2, 1), lambda layer, batch: nn.functional.mse_loss(layer(batch[0])[:, 0], batch[1]))
    data = kit.fit(model, WINE, Uniform(20), input_key=["hue", "ash"], label_key="alcohol")[2]
    given = torch.column_stack(model.batches[0]).tolist()
    assert sorted(given) == sorted(WINE.loc[data.queried_ids, ["hue", "ash", "alcohol"]].to_numpy("f").tolist())


def test_a_column_of_text_is_the_input():
    table = pd.DataFrame(kit.texts(), columns=["text", "label"]).assign(stars=1)
    model = kit.fit(LinearProbe(), table, GeneralBBQ(20))[1]
    assert model(["lost card", "euro rate", "send money"]).argmax(1).tolist() == [0, 1, 2]


def test_a_bad_table_is_refused_by_its_cause():
    with pytest.raises(UnlearningError, match="which is the label is unclear"):
        UnlearningDataModule(WINE.drop(columns="target"))
    with pytest.raises(UnlearningError, match="no column 'hue'"):
        UnlearningDataModule(WINE, WINE.drop(columns="hue"))
    with pytest.raises(UnlearningError, match="infinity"):
        CoreSetClassifier().fit(WINE / 0, WINE["target"])
    with pytest.raises(UnlearningError, match="GeneralBBQ"):
        CoreSetClassifier(BBQ()).fit(WINE, WINE["target"])


def hugging_face():
    x, y = h.blobs(30)
    columns = {"x": x.tolist(), "label": y.tolist(), "id": h.names(30), "owner": ["ann", "bob"] * 15}
    rows = datasets.Dataset.from_dict(columns).class_encode_column("owner")
    return rows.cast_column("label", datasets.ClassLabel(names=["eel", "cat", "dog"]))


VIEWS = {
    "plain": lambda rows: rows,
    "some columns": lambda rows: rows.with_format("torch", columns=["x", "label"]),
    "numpy": lambda rows: rows.with_format("numpy"),
    "pandas": lambda rows: rows.with_format("pandas"),
    "transform": lambda rows: rows.with_transform(lambda batch: {"x": torch.tensor(batch["x"]), "y": batch["label"]}),
    "subset": lambda rows: Subset(rows.shuffle(seed=0), range(29, -1, -1)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_hugging_face_dataset_keeps_its_ids_subjects_and_class_names(view):
    _, model, data = kit.fit(LinearProbe(), VIEWS[view](hugging_face()), Uniform(1.0), ids="id", subjects="owner")
    assert model.classes == ["eel", "cat", "dog"] and data.queried_subjects == ["ann", "bob"]
    assert data.unlearn(subjects=["ann"]).retrained and data.queried_ids == h.names(30)[1::2]
    assert model.head.core.survivors()[1].tolist() == h.blobs(30)[1][1::2].tolist()


def test_a_person_who_was_erased_by_number_stays_out_under_their_name():
    rows = hugging_face()
    first = rows.select(range(20))
    data = kit.fit(LinearProbe(), first, Uniform(1.0), ids="id", subjects=first["owner"][:])[2]
    data.unlearn(subjects=[0])
    # Version 0.2.0 knew a ClassLabel's subjects by their numbers.
    data.found_ledger.change("UPDATE ledger SET old_requests = 1")
    assert kit.fit(LinearProbe(), rows, Uniform(1.0), ids="id", subjects="owner")[2].queried_ids == h.names(30)[1::2]


def test_named_class_numbers_do_not_hide_a_dataset_whose_preprocessing_changed():
    rows = hugging_face()
    kit.fit(LinearProbe(), rows, Uniform(1.0), ids="id")[2].unlearn(ids=h.names(1))
    doubled = rows.with_transform(lambda batch: {"x": 2 * torch.tensor(batch["x"]), "label": batch["label"]})
    assert kit.fit(LinearProbe(), doubled, Uniform(1.0), ids="id")[2].queried_ids == h.names(30)[1:]
