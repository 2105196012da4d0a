"""The sizes past which a job is refused before any work is done."""

import math
from numbers import Real

from torch_unlearn.errors import UnlearningError

MAX_EXAMPLES = 50_000_000
# Entries are below 2**15, so sums of their products over this many rows stay below 2**53 and are exact.
MAX_CORE = 8_000_000
MAX_FEATURES = 16_384
MAX_CLASSES = 32_768


def check_limit(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise UnlearningError(f"Got {count:,} {what}, and the limit is {limit:,}. {remedy}")


def check_examples(count: int) -> None:
    check_limit(count, MAX_EXAMPLES, "examples", "Select from a part of the data.")


def check_core(count: int) -> None:
    check_limit(count, MAX_CORE, "core examples", "Lower the budget.")


def check_features(count: int) -> None:
    check_limit(count, MAX_FEATURES, "features an example", "Use an encoder with a smaller output.")


def check_classes(count: int) -> None:
    check_limit(count, MAX_CLASSES, "classes", "Number the classes from 0 without gaps, or merge some.")


def check_positive(value: object, what: str, or_zero: bool = False) -> None:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < math.inf or (or_zero and number == 0)):
        raise UnlearningError(f"{what} must be a positive number{' or 0' * or_zero}, but it is {value!r}.")


def check_count(value: object, what: str, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise UnlearningError(f"{what} must be an int of at least {least}, but it is {value!r}.")
