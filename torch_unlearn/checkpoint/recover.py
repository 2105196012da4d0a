"""Going on after a ledger has been lost, or replaced by an older backup."""

from pathlib import Path

from torch_unlearn.errors import UnlearningError
from torch_unlearn.store import files
from torch_unlearn.store.database import NAME
from torch_unlearn.store.files import PathLike
from torch_unlearn.store.finding import ledger_path, models_in, place_of
from torch_unlearn.store.headers import read_header
from torch_unlearn.store.index import FileIndex
from torch_unlearn.store.ledger import Ledger
from torch_unlearn.store.marks import Entry
from torch_unlearn.store.survey import Survey


def recover_ledger(path: PathLike, *, ledger: PathLike | None = None) -> Path:
    """Accept that a checkpoint's ledger has lost requests, and track the files that can be found.

    The lost requests do not come back: send them again before the next fit or reselection.

    Args:
        path: Any checkpoint of the project.
        ledger: Where the ledger is, or is to be. By default where it was, or beside a checkpoint that has moved.

    Returns:
        The ledger's path.

    Raises:
        UnlearningError: If another file or another ledger is in that place.

    Example:
        >>> recover_ledger("model.ckpt")
        >>> unlearn_checkpoint("model.ckpt", subjects=everyone_who_has_asked)
    """
    path = files.locate(path).resolve()
    header = read_header(path)
    if header.record is None:
        raise UnlearningError(f"{path} is an export. Pass the path of a checkpoint.")
    address = header.record.ledger
    was = files.joined(path.parent, address.relative)
    default = place_of(address, path) or (was if str(was) == address.absolute else path.parent / NAME)
    place = default if ledger is None else ledger_path(ledger)
    if place.is_file() and not place.stat().st_size:
        place.unlink()
    found = Ledger(place, address.id)
    if found.id != address.id:
        raise UnlearningError(f"{place} is the ledger of other runs. Choose another place with `ledger`.")

    index = FileIndex(found)
    with found.lock(), found.transaction():
        others = [other for _, other in models_in([place.parent, path.parent, *index.roots().values()])]
        reflected = [other.request for other in (address, found.address(path), *others) if other.id == found.id]
        found.log("recover", header.record.scope, Entry(), {}, number=max(reflected) + 1)
        Survey(index, (path, header)).save()
    return place
