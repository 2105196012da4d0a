"""Reading what a file says of itself and which tensors it has, without torch or onnx, and without loading them."""

import json
import os
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk
from torch_unlearn.files.disk import ZIP_START
from torch_unlearn.files.record import KEY, LAST, RunRecord
from torch_unlearn.ledger.index import EXPORT, FOREIGN
from torch_unlearn.ledger.ledger import Address

SAFETENSORS, ONNX, PT2 = SUFFIXES = (".safetensors", ".onnx", ".pt2")
ZIP = ".zip"
FIRST_BYTES = 9
# The format's own limit on a safetensors header.
_LONGEST_HEADER = 10**8
# Field numbers in onnx.proto: of a model, of its graph, and of a tensor.
_GRAPH, _METADATA, _INITIALIZER, _RAW_DATA, _EXTERNAL_DATA = 7, 14, 5, 9, 13


class Span(NamedTuple):
    """Where a tensor's bytes lie: in the file itself, or in the one `beside` it that it names."""

    start: int
    size: int
    beside: str = ""


def container(start: bytes) -> str | None:
    """The kind of file that opens with these first bytes, if it is one that can hold a model."""
    if start.startswith(ZIP_START):
        return ZIP
    if start[8:FIRST_BYTES] == b"{" and int.from_bytes(start[:8], "little") <= _LONGEST_HEADER:
        return SAFETENSORS
    # That is the tag of ir_version, an ONNX file's first field.
    return ONNX if start.startswith(b"\x08") else None


def read_safetensors(file: BinaryIO) -> tuple[str | None, list[Span]]:
    """This library's metadata, if the file has it, and its tensors."""
    file.seek(0)
    header: dict[str, Any] = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    metadata, offsets = header.pop("__metadata__", {}), (tensor["data_offsets"] for tensor in header.values())
    return metadata.get(KEY), [Span(file.tell() + start, end - start) for start, end in offsets]


def read_onnx(file: BinaryIO) -> tuple[str | None, list[Span]]:
    """This library's metadata, if the file has it, and its tensors. The onnx package would load them all."""
    model, spans = _fields(file, Span(0, file.seek(0, os.SEEK_END))), list[Span]()
    for tensor in (tensor for graph in model.get(_GRAPH, ()) for tensor in _fields(file, graph).get(_INITIALIZER, ())):
        fields = _fields(file, tensor)
        spans += fields.get(_RAW_DATA, ())
        if outside := _texts(file, fields.get(_EXTERNAL_DATA, [])):
            spans.append(Span(int(outside.get("offset", 0)), int(outside.get("length", 0)), outside["location"]))
    return _texts(file, model.get(_METADATA, [])).get(KEY), spans


def _texts(file: BinaryIO, entries: list[Span]) -> dict[str, str]:
    """A protobuf list of keys with their values."""
    pairs = ([file.read(span.size).decode() for _, span in _each_field(file, entry)] for entry in entries)
    return {pair[0]: pair[-1] for pair in pairs}


def _fields(file: BinaryIO, message: Span) -> dict[int, list[Span]]:
    fields: dict[int, list[Span]] = {}
    for number, span in _each_field(file, message):
        fields.setdefault(number, []).append(span)
    return fields


def _each_field(file: BinaryIO, message: Span) -> Iterator[tuple[int, Span]]:
    """The number and the place of each text or message in a protobuf message, with the file at that place."""
    place, end = message.start, message.start + message.size
    while place < end:
        file.seek(place)
        number, wire_type = divmod(_varint(file), 8)
        value = _varint(file)
        start = file.tell()
        place = start + value if wire_type == 2 else start
        if not number or wire_type not in (0, 2) or place > end:
            raise ValueError("not an ONNX file")
        if wire_type == 2:
            yield number, Span(start, value)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a protobuf number")


_TYPES = {"ByteStorage": np.dtype("u1"), "LongStorage": np.dtype("<i8")}
_LIGHTNING = b"pytorch-lightning_version"


@dataclass(frozen=True)
class Header:
    """A file's own account of where it belongs. An export has no `record`, and one of format 1 no `ledger` either.

    Attributes:
        kind: "probe", "network", "export", or "foreign" for a file that does not name this library.
        suffix: For an export, the usual suffix of its kind.
        inputs: For an export with a graph, what that takes. Only the model's code can write such a file again.
        checksums: For a zip, those of its entries.
        spans: For any other file, where its tensors lie.
        trained: For a checkpoint, the checksums of the tensors that its fit produced.
        weights: Whether it has the last weights of its fit, the best or others.
        is_rewritten: Whether another program has plainly saved it again.
    """

    kind: str = FOREIGN
    signature: str = ""
    format: int = 0
    ledger: Address | None = None
    run: str = ""
    generation: int = 0
    core: str = ""
    weights_only: bool = True
    record: RunRecord | None = None
    suffix: str = ""
    inputs: dict[str, Any] | None = None
    checksums: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    trained: set[int] = field(default_factory=set)
    weights: str = LAST
    is_rewritten: bool = False


def read_header(path: Path) -> Header:
    """The header of a checkpoint or an export. Any other file is refused."""
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "is no file"
        raise UnlearningError(f"{path} {found}. Pass the path of a checkpoint, which `torch-unlearn status` lists.")
    if (header := read_any(path)).kind == FOREIGN:
        raise UnlearningError(
            f"{path} was not written by torch_unlearn, so it does not say what it was trained on. It was left as it "
            "is. Pass a checkpoint or an export of a run, or ask `torch-unlearn status` about the file's folder."
        )
    return header


def read_any(path: Path) -> Header:
    """The header of any file. One that may be a checkpoint and cannot be read is refused."""
    is_torch_file = True
    try:
        # One handle serves all reads, so a file that is replaced meanwhile is still read whole.
        with path.open("rb") as file:
            start = file.read(4096)
            kind, is_torch_file = container(start[:FIRST_BYTES]), b"/data.pkl" in start
            if kind == ZIP:
                return _of_zip(file, path)
            if kind is None:
                return Header()
            text, spans = (read_onnx if kind == ONNX else read_safetensors)(file)
            # The library puts its metadata right after an ONNX file's version, and onnx puts it last.
            is_rewritten = kind == ONNX and KEY.encode() not in start[:32]
            return _of_export(file, kind, text, spans=spans, is_rewritten=is_rewritten)
    except UnlearningError:
        raise
    except Exception as error:
        if is_torch_file:
            raise unreadable(path, error) from error
        return Header()


def unreadable(path: Path, error: Exception) -> UnlearningError:
    cause = "is cut short or damaged"
    if isinstance(error, PermissionError):
        cause = "may not be read by this user"
    elif "Unsupported global" in str(error):
        cause = "holds objects that are unsafe to load"
    return UnlearningError(f"{path} cannot be read as a checkpoint: it {cause}. It was left as it is.")


def _of_export(file: BinaryIO, suffix: str, text: str | bytes | None, **more: Any) -> Header:
    if text is None:
        return Header(**more)
    said = json.loads(text)
    if said["format"] > 1:
        more |= {name: said.get(name) for name in ("run", "generation", "core", "inputs")}
        more |= {"ledger": Address(**said["ledger"]), "weights": said.get("weights", LAST)}
    return Header(EXPORT, disk.signature(file), said["format"], suffix=suffix, **more)


def _of_zip(file: BinaryIO, path: Path) -> Header:
    with zipfile.ZipFile(file) as archive:
        by_name = {entry.filename: _checksum(archive, entry) for entry in archive.infolist()}
        folder, checksums = next(iter(by_name)).partition("/")[0], list(by_name.values())
        if f"{folder}/data.pkl" not in by_name or not _has_record(archive, f"{folder}/data.pkl"):
            text = next((archive.read(name) for name in by_name if name.endswith(f"/extra/{KEY}")), None)
            return _of_export(file, PT2, text, checksums=checksums)
        checkpoint = _Reader(archive, folder).load()
        if KEY not in checkpoint:
            return Header(checksums=checksums)
        record = RunRecord.of(checkpoint, path)

    def floats(tensors: dict[str, Any], prefix: str = "") -> set[int]:
        chosen = (value for name, value in tensors.items() if name.startswith(prefix))
        return {by_name[value.name] for value in chosen if isinstance(value, _UnreadTensor) and value.may_be_learned}

    trained = floats(checkpoint["state_dict"], "head." if record.probe else "") - floats(record.initial)
    place = record.ledger, record.run, record.generation, record.core_key, "optimizer_states" not in checkpoint
    described = record.kind, disk.signature(file), checkpoint[KEY]["format"], *place
    return Header(*described, record, checksums=checksums, trained=trained, weights=record.weights)


def _checksum(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> int:
    if entry.CRC or not entry.file_size:
        return disk.checksum(entry.file_size, entry.CRC)
    # torch can be told to save without them, and zipfile reads such an entry only if it has none at all.
    del entry.CRC
    with archive.open(entry) as content:
        return disk.read_checksum(content, entry.file_size)


def _has_record(archive: zipfile.ZipFile, name: str) -> bool:
    """Whether a pickle is Lightning's and has this library's key. No other is ever parsed."""
    with archive.open(name) as content:
        block = content.read(4096)
        if _LIGHTNING not in block:
            return False
        while KEY.encode() not in block and (more := content.read(2**20)):
            block = block[-len(KEY) :] + more
        return KEY.encode() in block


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
        (self._archive, self.name, self._dtype), self._offset, self.shape = storage, offset, shape
        self.may_be_learned = self._dtype is _Ignored and int(np.prod(shape)) > 1

    def numpy(self, force: bool) -> NDArray[Any]:
        values = np.frombuffer(bytearray(self._archive.read(self.name)), self._dtype)
        return values[self._offset : self._offset + int(np.prod(self.shape))].reshape(self.shape)


class _Reader(pickle.Unpickler):
    """Reads the archive that torch.save writes."""

    def __init__(self, archive: zipfile.ZipFile, folder: str) -> None:
        self._archive, self._folder = archive, folder
        super().__init__(archive.open(f"{folder}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        return {"OrderedDict": OrderedDict, "_rebuild_tensor_v2": _UnreadTensor, **_TYPES}.get(name, _Ignored)

    def persistent_load(self, saved: Any) -> Any:
        _, dtype, key, *_ = saved
        return self._archive, f"{self._folder}/data/{key}", dtype
