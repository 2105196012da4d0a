"""Looking into safetensors and ONNX files without loading them, and so without torch or onnx."""

import json
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from torch_unlearn.files.disk import ZIP_START
from torch_unlearn.files.record import KEY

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
