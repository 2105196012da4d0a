from pathlib import Path

import pytest

from torch_unlearn import UnlearningError
from torch_unlearn.files.lists import MAX_BYTES, MAX_LINES, read_request


def listed(text, **options):
    Path("request").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_request(Path("request"), **options)


def read(text, **options):
    return listed(text, **options)[:2]


@pytest.mark.parametrize(
    "text",
    [
        "a1\nb2",
        "\ufeffa1 \r\n\r\n  b2\r\n",
        "a1\rb2\r",
        "```csv\nid\na1\nb2\n```",
        '"a1",\n"b2",\n,\n',
        "Erasure requests, March\n\na1\nb2\n",
        "\ufeffa1\n\ufeffb2\n",
        "\ufeffid\na1\n\ufeffid\nb2\n",
        'id\n="a1"\n"=""b2"""\n',
        ",id\n0,a1\n1,b2\n",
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
        ("id\n5\n1E+11\n", "Line 3 .* rounded"),
        ('id\n"a1\nb2\n', "quotes"),
        ('id\n"a1\nb2"\n', "Line 2 .* several lines"),
        ('id,note\na1,"late\nb2,\n', "Line 2 .* quotes"),
        ("id,note\na1,x\nnote,id\ny,b2\n", "Line 3 .* other columns"),
    ],
)
def test_what_is_ambiguous_is_refused(text, cause):
    with pytest.raises(UnlearningError, match=cause):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        "\na1\nid\nb2\n",
        "\nann\nid\nb2\n",
        "\nAnn\nid\nb2\nBo\n",
        "Erasure requests\na1\nnote,id\nx,b2\n",
        "\nsome words,a1\nnote,id\nx,b2\n",
        "\n- a1\nid\nb2\n",
        "\na1 c3\nid\nb2\n",
        "\ncat/my old photo.jpg\nid\ncat/1.jpg\n",
        "\nMary Ann Li\nsubject\nbo\n",
        "\nmary ann\nsubject\nbo li\n",
    ],
)
def test_a_value_above_the_header_is_refused_with_its_line(text):
    with pytest.raises(UnlearningError, match=r"Line 2 .* could be a value"):
        read(text)


@pytest.mark.parametrize("first", ["- a1", "1. a1", "a1 c3", "Scan 7", "my old photo.jpg"])
def test_a_first_line_that_could_be_a_value_is_one(first):
    assert listed(f"{first}\nb2\n")[1:3] == ([first, "b2"], [])


@pytest.mark.parametrize(
    ("text", "title"),
    [
        ("Erasure requests, March\n\nb2\n", ["Erasure requests, March"]),
        ("Requests\nid\nb2\n", ["Requests"]),
        ("Erasure requests;\nDate:;2026-03-01\n\nsubject;x\nb2;y\n", ["Erasure requests", "Date:", "2026-03-01"]),
        ("Erasure Requests\nsubject\nb2\n", ["Erasure Requests"]),
        ("id\nb2\n", []),
    ],
)
def test_what_is_skipped_as_a_title_is_returned(text, title):
    assert listed(text)[1:3] == (["b2"], title)


def test_each_value_has_its_reference():
    assert listed("Reference,subject\nT-1,ann\n,bo\n\nT-3,ann\n").references == ["T-1", None, "T-3"]
    assert listed("id;ticket\n1;T-1\n2\n").references == ["T-1", None]
    assert listed("ticket,id,reference\nT-1,1,R-1\n").references == ["R-1"]
    assert listed("reference\n1\n", column="reference").references == [None]
    assert listed("id\n1\n2\n").references == listed("1\n2\n").references == [None, None]


def test_a_million_ordinary_lines_are_within_the_limits():
    line = "firstname.lastname1234@mail.example.com,TICKET-1234567\r\n"
    assert 1_000_001 * len(line) < MAX_BYTES and MAX_LINES > 1_000_001


@pytest.mark.parametrize(
    ("piece", "count", "cause"),
    [
        (b"1\r", MAX_LINES + 1, "past the limit"),
        (b"a" * 63 + b"\n", MAX_BYTES // 64 + 1, "past the limit"),
        (b"a1,", 100_000, "Line 1 .* characters"),
        (b'"\n",', 100_000, "Line 1 .* a row is longer"),
    ],
)
def test_a_file_past_a_limit_is_refused(piece, count, cause):
    with pytest.raises(UnlearningError, match=cause):
        read(piece * count)
