"""Where each kind of export keeps what it says of itself. Reading that needs neither torch nor onnx."""

import json
import os
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from torch_unlearn.store import files
from torch_unlearn.store.record import KEY

SAFETENSORS, ONNX, PT2 = SUFFIXES = (".safetensors", ".onnx", ".pt2")
_LONGEST_METADATA = 10**8
# Field numbers in onnx.proto: ModelProto.metadata_props, and the key and the value of one entry.
_METADATA, _KEY, _VALUE = 14, 1, 2
# An ONNX file opens with the tag of its first field, ir_version.
_ONNX_START = b"\x08"


def read_metadata(file: BinaryIO) -> tuple[str, dict[str, Any]] | None:
    """The usual suffix of an export, whatever it is called now, and its metadata. A checkpoint gives None."""
    start = file.read(9)
    if start.startswith(files.ZIP_START):
        with zipfile.ZipFile(file) as archive:
            names = [name for name in archive.namelist() if name.endswith(f"/{KEY}")]
            return (PT2, json.loads(archive.read(names[0]))) if names else None
    if start[8:] == b"{":
        file.seek(8)
        text = file.read(min(int.from_bytes(start[:8], "little"), _LONGEST_METADATA)).decode()
        return SAFETENSORS, json.loads(json.JSONDecoder().raw_decode(text)[0]["__metadata__"][KEY])
    if start.startswith(_ONNX_START):
        return ONNX, json.loads(_onnx_metadata(file))
    raise ValueError("neither a checkpoint nor an export")


def _onnx_metadata(file: BinaryIO) -> bytes:
    for number, start, length in _fields(file, 0, file.seek(0, os.SEEK_END)):
        if number == _METADATA and length <= _LONGEST_METADATA:
            entry = {part: file.read(size) for part, _, size in _fields(file, start, start + length)}
            if entry.get(_KEY) == KEY.encode():
                return entry[_VALUE]
    raise ValueError("an ONNX file of another program")


def _fields(file: BinaryIO, place: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and length of each text or message in a protobuf message, with the file at that start."""
    while place < end:
        file.seek(place)
        number, wire_type = divmod(_varint(file), 8)
        value = _varint(file)
        start = file.tell()
        place = start + value if wire_type == 2 else start
        if wire_type not in (0, 2) or place > end:
            raise ValueError("not an ONNX file")
        if wire_type == 2:
            yield number, start, value


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a protobuf number")
