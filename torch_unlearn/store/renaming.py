"""Noticing a dataset that the ledger knows under another name, where its erasures would not apply."""

import warnings
from collections.abc import Callable

from torch_unlearn.errors import UnlearningError
from torch_unlearn.store.ledger import Ledger


def check_name(ledger: Ledger, chosen: bool, loses_examples: Callable[[Ledger], bool]) -> None:
    """Refuse a default name if another name's erasures fit this data. A `chosen` one is the user's word, and warns.

    A default name changes with a folder or a class, which nobody means as a readmission.
    """
    if chosen and ledger.erased():
        return
    for name in ledger.database.datasets():
        other = Ledger(ledger.path, name)
        if name == ledger.dataset or not other.erased() or not loses_examples(other):
            continue
        found = f"Examples of {ledger.dataset!r} match some that were erased from {name!r}"
        if not chosen:
            raise UnlearningError(
                f"{found}, according to {ledger.path}. Nothing was trained. If it is the same dataset, pass "
                f"name={name!r} to the DataModule; if it is another, pass name={ledger.dataset!r}."
            )
        warnings.warn(
            f"{found}, and are NOT left out here. If it is the same dataset, stop and pass name={name!r}.", stacklevel=2
        )
