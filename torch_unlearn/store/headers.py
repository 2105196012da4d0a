"""Reading what a checkpoint or an export says of itself, without torch and without its weights."""

import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.errors import UnlearningError
from torch_unlearn.store import files
from torch_unlearn.store.containers import read_metadata
from torch_unlearn.store.record import Address, RunRecord

EXPORT = "export"
_TYPES = {"ByteStorage": np.dtype("u1"), "LongStorage": np.dtype("<i8")}


@dataclass(frozen=True)
class Header:
    """A file's own account of where it belongs. An export has no `record`, and one of format 1 no `ledger` either.

    Attributes:
        suffix: For an export, the usual suffix of its kind.
        inputs: For an export with a graph, what that takes. Only the model's code can write such a file again.
    """

    signature: str
    kind: str
    ledger: Address | None = None
    run: str = ""
    generation: int = 0
    core: str = ""
    weights_only: bool = True
    record: RunRecord | None = None
    suffix: str = ""
    inputs: dict[str, Any] | None = None


def read_header(path: Path) -> Header:
    """The header of a checkpoint or an export. Any other file is refused."""
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "is no file"
        raise UnlearningError(f"{path} {found}. Pass the path of a checkpoint, which `torch-unlearn status` lists.")
    try:
        # One handle serves all reads, so a file that is replaced meanwhile is still read whole.
        with path.open("rb") as file:
            export = read_metadata(file)
            return _of_checkpoint(file, path) if export is None else _of_export(file, *export)
    except UnlearningError:
        raise
    except Exception as error:
        raise unreadable(path, error) from error


def unreadable(path: Path, error: Exception) -> UnlearningError:
    cause = "is cut short, damaged or another kind of file"
    if isinstance(error, PermissionError):
        cause = "may not be read by this user"
    elif "Unsupported global" in str(error):
        cause = "holds objects that are unsafe to load"
    return UnlearningError(f"{path} cannot be read as a checkpoint: it {cause}. It was left as it is.")


def _of_export(file: BinaryIO, suffix: str, said: dict[str, Any]) -> Header:
    if said["format"] == 1:
        return Header(files.signature(file), EXPORT, suffix=suffix)
    place = Address.from_state(said["ledger"]), said["run"], said["generation"], said["core"]
    return Header(files.signature(file), EXPORT, *place, suffix=suffix, inputs=said.get("inputs"))


def _of_checkpoint(file: BinaryIO, path: Path) -> Header:
    with zipfile.ZipFile(file) as archive:
        checkpoint = _Reader(archive).load()
        record = RunRecord.of(checkpoint, path)
    weights_only = "optimizer_states" not in checkpoint
    return Header(
        files.signature(file), record.kind, record.ledger, record.run, record.generation, record.core_key,
        weights_only, record,
    )  # fmt: skip


class _Ignored(dict[Any, Any]):
    """Stands in for any object that is not plain data. None of the code that a file names is run."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def _ignore(self, *_: Any) -> None:
        pass

    __setstate__ = __call__ = append = extend = add = _ignore
    __hash__ = object.__hash__  # type: ignore[assignment]


class _UnreadTensor:
    """A tensor of a checkpoint that is read only if asked for."""

    def __init__(self, storage: tuple[zipfile.ZipFile, str, Any], offset: int, shape: tuple[int, ...], *_: Any) -> None:
        self._storage, self._offset, self.shape = storage, offset, shape

    def numpy(self, force: bool) -> NDArray[Any]:
        archive, name, dtype = self._storage
        values = np.frombuffer(bytearray(archive.read(name)), dtype)
        return values[self._offset : self._offset + int(np.prod(self.shape))].reshape(self.shape)


class _Reader(pickle.Unpickler):
    """Reads the archive that torch.save writes."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._folder = archive, archive.namelist()[0].partition("/")[0]
        super().__init__(archive.open(f"{self._folder}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        return {"OrderedDict": OrderedDict, "_rebuild_tensor_v2": _UnreadTensor, **_TYPES}.get(name, _Ignored)

    def persistent_load(self, saved: Any) -> Any:
        _, dtype, key, *_ = saved
        return self._archive, f"{self._folder}/data/{key}", dtype
