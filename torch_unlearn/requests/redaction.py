"""Taking erased names out of the configs and audits that the library has written."""

from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

from torch_unlearn.core.ids import Id
from torch_unlearn.files import documents
from torch_unlearn.files.record import RunRecord
from torch_unlearn.ledger import cores, index
from torch_unlearn.ledger.erased import Ids, compare
from torch_unlearn.ledger.ledger import Ledger


def redact(ledger: Ledger, records: Iterable[RunRecord], is_dry: bool) -> list[str]:
    """Rewrite the documents that have an erased name, or a class that one of `records` has lost. Return their paths."""
    if not (tracked := index.tracked(ledger, [index.DOCUMENT])):
        return []
    latest = sorted(records, key=lambda record: record.generation)
    classes = {record.run: record.manifest.classes for record in latest if record.manifest.classes}

    @cache
    def has_ids_of(run: str, dataset: str) -> bool:
        tables = (cores.of_dataset(ledger, own.key) for own in cores.datasets(ledger, run=run))
        return not dataset or any(compare(ledger, dataset, table) is Ids.SAME for table in tables)

    def is_erased(run: str, kind: str, name: Id) -> bool:
        if kind == "id":
            found = ledger.erased_examples(id=ledger.digest([name], "id"))
            return any(has_ids_of(run, example.dataset) for _, example in found)
        if kind == "class" and name not in classes.get(run, [name]):
            return True
        return any(not found.readmitted for found in ledger.names("digest", ledger.digest_subjects([name])))

    changed: dict[Path, str] = {}
    with ledger.connected():
        for file in tracked:
            if (text := documents.without_erased(file.path, partial(is_erased, file.run))) is not None:
                changed[file.path] = text
    for path, text in {} if is_dry else changed.items():
        documents.write_text(path, text)
    return list(map(str, changed))
