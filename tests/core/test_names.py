import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import helpers as h
from torch_unlearn import UnlearningError
from torch_unlearn.core.ids import Lookalikes, as_ids, loose_form
from torch_unlearn.core.subjects import check_subjects

OWNERS = ["ann", "bo", "cy", "di", "ed"]
ROWS = {"whole": [0, 1, 2, 3, 4], "filtered": [0, 2, 3], "shuffled": [3, 0, 4, 1, 2], "both": [4, 0, 2]}
IDS = {"names": list("vwxyz"), "numbers": [10, 11, 12, 13, 14], "small": [2, 0, 1, 4, 3], "from one": [1, 2, 3, 4, 5]}


def frame(ids="names", rows="whole"):
    return pd.DataFrame({"id": IDS[ids], "owner": OWNERS}).iloc[ROWS[rows]]


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("ids", IDS)
def test_two_columns_of_one_frame_go_row_by_row(ids, rows):
    table = frame(ids, rows)
    assert check_subjects(table["owner"], table["id"].tolist(), table["id"]) == [OWNERS[row] for row in ROWS[rows]]


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("ids", IDS)
def test_a_series_indexed_by_id_is_read_by_its_index(ids, rows):
    column, owners = frame(ids, rows)["id"], frame(ids).set_index("id")["owner"].sort_index()[::-1]
    for given_ids in (column, column.tolist()):
        assert check_subjects(owners, column.tolist(), given_ids) == [OWNERS[row] for row in ROWS[rows]]


def test_a_series_whose_index_has_one_meaning():
    assert check_subjects(pd.Series(OWNERS), IDS["names"]) == OWNERS
    assert check_subjects(pd.Series(OWNERS), [0, 1, 2, 3, 4]) == OWNERS
    assert check_subjects(frame(rows="filtered")["owner"], [0, 1, 2]) == ["ann", "cy", "di"]
    assert check_subjects(pd.Series({11: "bo", 10: "ann", 12: "cy"}), [10, 11], [10, 11]) == ["ann", "bo"]
    assert check_subjects(frame()["owner"], list("zvx"), frame(rows="both")["id"]) == ["ed", "ann", "cy"]


@pytest.mark.parametrize(
    ("owners", "ids", "given_ids"),
    [
        (frame(rows="shuffled")["owner"], [0, 1, 2, 3, 4], None),
        (frame(rows="shuffled")["owner"], IDS["names"], IDS["names"]),
        (frame()["owner"], IDS["small"], IDS["small"]),
        (frame()["owner"], [0, 1, 2], None),
        (frame()["owner"], [1, 3, 4], frame("from one", "filtered")["id"]),
        (pd.Series({10: "ann", 12: "cy"}), [11, 10], [11, 10]),
    ],
)
def test_a_series_with_two_readings_is_refused(owners, ids, given_ids):
    with pytest.raises(UnlearningError, match=r"subjects\.tolist\(\) .* subjects\.to_dict\(\)"):
        check_subjects(owners, ids, given_ids)


@pytest.mark.parametrize(
    ("subjects", "cause"),
    [
        (["ann", None], "missing for the ids 'b'"),
        (["ann", " "], "missing for the ids 'b'"),
        (np.array([1, np.nan]), "missing for the ids 'b'"),
        (pd.Series([1, None], dtype="Int64"), "missing for the ids 'b'"),
        ({"b": None, "a": "ann"}, "missing for the ids 'b'"),
        (pd.Series({"a": "ann", "c": "cy"}), "no entry for the ids 'b'"),
        (pd.Series(["ann", "bo", "cy"], list("abb")), "two subjects, 'bo' and 'cy'"),
        (["Ann", "ann"], "'Ann', 'ann'"),
        (["ann", "ann "], "spell the name one way"),
        (["ann", "a\u200bnn"], "spell the name one way"),
        (["007", 7], "'007', 7"),
        (["007", "7"], "'007', 7"),
        ({"ann", "bo"}, "no order"),
        (frame()[:2], "DataFrame"),
    ],
)
def test_bad_subjects_are_named(subjects, cause):
    with pytest.raises(UnlearningError, match=cause):
        check_subjects(subjects, ["a", "b"])


def test_unicode_forms_are_joined_and_a_lone_one_is_kept():
    assert check_subjects(["Jose\u0301", "Jos\u00e9", "Zoe\u0308"], [0, 1, 2]) == [
        "Jos\u00e9",
        "Jos\u00e9",
        "Zoe\u0308",
    ]


@pytest.mark.parametrize("values", [frame(), {"a": 1}])
def test_a_table_or_mapping_is_not_read_as_its_keys(values):
    with pytest.raises(UnlearningError, match="keys or column names"):
        as_ids(values)


@pytest.mark.parametrize(
    "text",
    [
        *("\ufeffAnn Li", "ann li\u200b", "ann\xa0li", "a\xadnn  li", "\u202aann li\u202c", "\uff41nn li"),
        "\x1b[32mann li\x1b[0m",
        *("'ann li'", "\u201cann li\u201d", "\xab ann li \xbb", "`ann li`", '"ann li",', '="ann li"'),
        *("- ann li", "* ann li", "\u2022ann li", "\u2013 ann li", "12. ann li", "(b) ann li", "1) 'Ann Li'"),
    ],
)
def test_a_pasted_name_is_refused_with_its_match(text):
    assert loose_form(text) == "ann li"
    with pytest.raises(UnlearningError, match="but 'Ann Li' is in the core"):
        Lookalikes({"Ann Li", "Bo"}).refuse([text])


def test_numbers_keep_their_value():
    assert [*map(loose_form, ["007", "7.0", "- 7", "1. 7", "-7", "1.7", "1.png"])] == [7, 7, 7, 7, -7, "1.7", "1.png"]


@settings(max_examples=500, derandomize=True, database=None, deadline=None)
@given(st.text("-01.,) '\"=aA\u200b\u0301\xb4\u2022\u0149\xdf\u2474", max_size=8) | st.text(max_size=4))
def test_the_loose_form_is_its_own_loose_form(text):
    assert loose_form(loose_form(text)) == loose_form(text)


@pytest.mark.parametrize(
    ("known", "line", "found"),
    [
        ({"a1", "b2"}, "a1 b2", "'a1', 'b2'"),
        ({"a1"}, "z9 a1", "'a1'"),
        ({1, 2}, "[1,2]", "1, 2"),
        ({"Ann Li", "Bo"}, "Ann Li Bo", "'Ann Li', 'Bo'"),
        ({"Ann Li", "Bo"}, "Cy Wu; Ann Li", "'Ann Li'"),
    ],
)
def test_several_names_on_one_line_are_refused(known, line, found):
    with pytest.raises(UnlearningError, match=f"several on one line, and the core has {found}\\."):
        Lookalikes(known).refuse([line])


def test_a_stranger_who_shares_a_word_with_a_known_name_is_no_near_miss():
    names = Lookalikes({"Ann Li", "Bo"})
    with pytest.raises(UnlearningError, match="'BO' is unknown"):
        names.refuse(["Bo Wu", "Ann Wu", "Ann Li Wu", "BO"])


def test_names_are_checked_without_torch_or_pandas():
    modules = "torch_unlearn.core.subjects, torch_unlearn.files.lists"
    assert h.python("-c", f"import sys, {modules}; print(*{{'torch', 'pandas'}} & set(sys.modules))").stdout == "\n"
