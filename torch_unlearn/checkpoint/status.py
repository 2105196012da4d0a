"""The state of a ledger, or of one checkpoint's part of it."""

from typing import Any

from torch_unlearn.checkpoint.opening import Opened, PathLike
from torch_unlearn.core.receipt import Capacity
from torch_unlearn.errors import UnlearningError
from torch_unlearn.store import files
from torch_unlearn.store.catalogue import Catalogue, Entry, mend_command
from torch_unlearn.store.database import NAME, Database
from torch_unlearn.store.ledger import Ledger


def status(path: PathLike, ledger: PathLike | None = None) -> list[dict[str, Any]]:
    """For each dataset of a checkpoint, a ledger or a run's folder: its files and its requests."""
    place = files.locate(path).resolve()
    if place.is_dir() or place.suffix in (".sqlite", ".db"):
        place = place / NAME if place.is_dir() else place
        if not place.is_file():
            raise UnlearningError(f"There is no ledger at {place}. Pass a checkpoint, or the Trainer's root folder.")
        catalogues = [Catalogue(Ledger(place, name)) for name in Database(place).datasets()]
        return [_describe(catalogue, catalogue.entries()) for catalogue in catalogues]
    opened = Opened.at(place, ledger)
    record = opened.record
    if opened.ledger is None:
        capacity = Capacity(len(record.manifest.ids), record.selected)
        file = {"path": str(place), "state": "untracked", "capacity": capacity}
        return [{"dataset": record.dataset, "ledger": None, "files": [file], "requests": []}]
    catalogue = Catalogue(opened.ledger)
    return [_describe(catalogue, catalogue.including(catalogue.entries(), place, opened.checkpoint, record))]


def _describe(catalogue: Catalogue, entries: list[Entry]) -> dict[str, Any]:
    ledger, found = catalogue.ledger, {}
    erased = ledger.erased()
    for entry in entries:
        core, intact = catalogue.core(entry), entry.is_intact()
        if files.staging_folder(entry.path) or (entry.path in found and not intact):
            continue
        state = "gone or changed" if not intact else "stale" if erased.touches(core.digests) else "clean"
        found[entry.path] = {
            "path": str(entry.path),
            "state": state,
            "capacity": Capacity(len(core.digests.ids), core.selected),
        }
        if state == "stale" and entry.kind != "export":
            found[entry.path]["mend"] = mend_command(entry.path, entry.kind == "probe")
    return {
        "dataset": ledger.dataset,
        "ledger": str(ledger.path),
        "files": list(found.values()),
        "requests": ledger.requests(),
    }
