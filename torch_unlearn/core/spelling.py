"""Removing from a name what typing, pasting and spreadsheets add to it."""

import re
import unicodedata

_LEADING_ZEROS = re.compile(r"(?<![0-9])0+(?=[0-9])")
_WHOLE_DECIMAL = re.compile(r"(-?[0-9]+)[.,]0+")
# Terminal colours, control characters other than white space, and Unicode's default ignorable code points.
_INVISIBLE = re.compile(
    "\x1b\\[[0-9;]*m|"
    "[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f"
    "\u202a-\u202e\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\U000e0000-\U000e0fff]"
)
_QUOTE = re.compile("[\xab\xb4\xbb\u02bc\u2018-\u201f\u2032\u2033\u2039\u203a\u300c-\u300f\u301d-\u301f]")
_SURROUNDING = " '\"`,;<>[]*"
# A bullet, a dash that is no minus sign, a number such as "1." or "(a)", or the sign of a spreadsheet's ="007".
_LIST_MARK = re.compile(
    "(?:[\xb7\u2022\u2023\u2043\u2219\u25a0-\u25ff\u2610-\u2612\u2713\u2714\u27a2\u27a4\uf0a7\uf0b7]"
    r"|[-+\u2010-\u2015](?![0-9])|[0-9]+\. |\(?(?:[0-9]+|[a-z])\) |=(?=\"))(?=.)"
)


def plain_spelling(text: str) -> str:
    """The text that all spellings of a name share. `ids.loose_form` lists what it ignores."""
    text = _without_form(text)
    # Removing one wrapper can uncover another, as in a quoted name behind a bullet.
    while not text.isalnum() and (inner := _unwrap(text)) != text:
        text = inner
    return _LEADING_ZEROS.sub("", text) if "0" in text else text


def _without_form(text: str) -> str:
    """The text in one letter case, Unicode form, and kind of space, quote and slash."""
    if not (text.isascii() and text.isprintable()):
        text = _QUOTE.sub("'", _INVISIBLE.sub("", text))
        text = unicodedata.normalize("NFKD", text).casefold()
        # Decomposing can bring out more quotes, and letters that have a case.
        text = unicodedata.normalize("NFKC", _QUOTE.sub("'", unicodedata.normalize("NFKD", text).casefold()))
    else:
        text = text.lower()
    return " ".join(text.split()).replace("\\", "/")


def _unwrap(text: str) -> str:
    """The text without its outermost wrapper: quotes, a list mark, or a decimal point and zeros."""
    text = text.strip(_SURROUNDING) or text
    if mark := _LIST_MARK.match(text):
        return text[mark.end() :]
    return number[1] if (number := _WHOLE_DECIMAL.fullmatch(text)) else text
