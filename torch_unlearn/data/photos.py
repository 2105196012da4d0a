"""Reading plain image folders: each file once, on several threads, and no larger than the encoder needs."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from PIL.Image import Image

from torch_unlearn.core.ids import Id
from torch_unlearn.data.digests import bytes_content
from torch_unlearn.data.folders import Folders
from torch_unlearn.data.preparation import Preparation
from torch_unlearn.data.rows import naming
from torch_unlearn.data.targets import Label

T = TypeVar("T")

# A smaller file is decoded in less time than threads lose in waiting for the interpreter.
_FEWEST_BYTES_FOR_THREADS = 2**14


class Photo(NamedTuple):
    """An input that is ready to be batched, its label, and the content of its file."""

    inputs: Any
    label: Label
    content: bytes


def read_photos(folders: Folders, indices: Sequence[int], ids: Sequence[Id], preparation: Preparation) -> list[Photo]:
    """Some examples of plain folders, prepared for an encoder. The threads run neither torch nor the user's code."""

    def decode(place: int) -> tuple[Image, bytes]:
        path = folders.path(indices[place])
        with naming(ids[place]):
            content = Path(path).read_bytes()
            image = folders.loader(indices[place]).decode(content, path, preparation.side)
            return preparation.resized(image), bytes_content(content)

    # torch's count follows the user's limits, and is 1 in a loader's worker.
    threads = torch.get_num_threads() if _are_large(folders, indices[:4]) else 1
    photos = []
    for place, (image, content) in enumerate(_in_threads(decode, len(indices), threads)):
        with naming(ids[place]):
            photos.append(Photo(preparation.finished(image), folders.label(indices[place]), content))
    return photos


def _are_large(folders: Folders, indices: Sequence[int]) -> bool:
    with suppress(OSError):
        return any(Path(folders.path(index)).stat().st_size >= _FEWEST_BYTES_FOR_THREADS for index in indices)
    return False


def _in_threads(work: Callable[[int], T], count: int, threads: int) -> Iterator[T]:
    """The results of `work` from 0 up to `count`. Few are made ahead, as a whole photo takes tens of megabytes."""
    if threads == 1:
        yield from map(work, range(count))
        return
    ahead: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for place in range(count):
            ahead.append(pool.submit(work, place))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
