from pathlib import Path

import pytest

from torch_unlearn import UnlearningError
from torch_unlearn.store.tables import read_request


def read(text, **options):
    Path("request").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_request(Path("request"), **options)[:2]


@pytest.mark.parametrize(
    "text",
    [
        "a1\nb2",
        "\ufeffa1 \r\n\r\n  b2\r\n",
        "a1\rb2\r",
        "```csv\nid\na1\nb2\n```",
        '"a1",\n"b2",\n,\n',
        "Erasure requests, March\n\na1\nb2\n",
        "ID\na1\nb2\n",
        '\ufeffErasure requests;;\r\n;;\r\nname; Id ;note\r\nSmith, Ann; a1 ;\r\n;;\r\nBo;b2;"x;y"\r\n',
        'sep=,\nnote,id\n"two\nlines","a1" \n,b2',
        "id\twhen\na1\t3,5\nid\twhen\nb2\t4\n",
    ],
)
def test_files_as_people_save_them(text):
    assert read(text) == ("ids", ["a1", "b2"])


def test_a_name_is_never_skipped_as_a_title():
    with pytest.raises(UnlearningError, match="title or a name"):
        read("Mary Ann\n007\n", kind="subjects")


def test_the_header_or_an_option_says_what_the_values_are():
    assert read("Subject\nAnn Smith\n") == ("subjects", ["Ann Smith"])
    assert read("Ann Smith\nbo\n", kind="subjects") == ("subjects", ["Ann Smith", "bo"])
    assert read("cat/my photo.jpg\ncat/1.jpg\n") == ("ids", ["cat/my photo.jpg", "cat/1.jpg"])
    assert read("index,x\n007,1\n") == ("indices", ["007"])
    assert read("id,User_Name\n1,ann\n", column="user name", kind="subjects") == ("subjects", ["ann"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lists nobody"),
        ("a1\nb2".encode("utf-16"), "not UTF-8"),
        ("id,subject\n1,2\n", "exactly one column"),
        ("user,when\n1,2\n", "--column"),
        ("user\n1\n2\n", "header or a value"),
        ("Name\nann\nbo\n", "header or a value"),
        ("id,note\n,late\n", "Line 2 .* no id"),
        ("id\n1,2\n", "more cells"),
        ("id\n1.23457E+11\n", "rounded"),
        ('id\n"a1\nb2\n', "quotes"),
    ],
)
def test_what_is_ambiguous_is_refused(text, cause):
    with pytest.raises(UnlearningError, match=cause):
        read(text)
