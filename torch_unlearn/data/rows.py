"""Reading a dataset's rows as an input and a label. Plain image folders are read on threads, each file once."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from PIL.Image import Image
from torch.utils.data import IterableDataset, Subset

from torch_unlearn.core.ids import Id
from torch_unlearn.data.classes import Label, OtherTarget, parse_label
from torch_unlearn.data.digests import bytes_content
from torch_unlearn.data.folders import Folders, leaves
from torch_unlearn.data.frames import Frame, class_names, is_hugging_face
from torch_unlearn.data.keys import TOKEN_KEYS, Key, find, missing
from torch_unlearn.data.preparation import Alone, Preparation, Tokens
from torch_unlearn.errors import UnlearningError, some


def check_dataset(dataset: Any, what: str) -> None:
    if isinstance(dataset, dict) and isinstance(next(iter(dataset), None), str):
        raise UnlearningError(f"The {what} is a {type(dataset).__name__} of {some(dataset)}. Pass one split of it.")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise UnlearningError(
            f"The {what} is a {type(dataset).__name__}, which is iterable at most: an example cannot be read again "
            "by its index. Pass a map-style dataset, with __getitem__ and __len__."
        )
    if len(dataset) == 0:
        raise UnlearningError(f"The {what} is empty. Pass one with examples.")


def unwrap(dataset: Any) -> tuple[Any, Sequence[int]]:
    """The dataset under any `Subset`s, and the indices in it of the given dataset's examples."""
    if not isinstance(dataset, Subset):
        return dataset, range(len(dataset))
    base, indices = unwrap(dataset.dataset)
    return base, [indices[int(index)] for index in dataset.indices]


@contextmanager
def naming(id_: object) -> Iterator[None]:
    """Say which example an error in the block is about."""
    try:
        yield
    except Exception as error:
        raise _unreadable(id_, error) from error


def _unreadable(id_: object, error: Exception) -> UnlearningError:
    kind = "" if isinstance(error, UnlearningError) else f"{type(error).__name__}: "
    return UnlearningError(f"Example {id_!r} cannot be read: {kind}{error}")


class Rows:
    """A dataset whose rows are (input, label, ...) tuples or dicts.

    Attributes:
        class_names: The names that the dataset itself gives to its classes.
        frame: The table, if the dataset is one or a part of one.
        is_padded: Whether a `collate_fn` joins the rows, so that sequences may differ in length.
    """

    def __init__(self, dataset: Any, input_key: Key = None, label_key: Key = None) -> None:
        # Datasets of one kind that are joined are read as the first is.
        base, *others = leaves(dataset)
        base = base if all(type(other) is type(base) for other in others) else dataset
        self.frame = base if isinstance(base, Frame) else None
        self.dataset = dataset
        self.keys = (input_key, label_key) if self.frame is None else (None, None)
        self.folders = Folders.of(dataset)
        self.folder_classes = None if self.folders is None else self.folders.classes
        self.class_names = class_names(base, label_key) if is_hugging_face(base) else self.folder_classes
        self.is_padded = False

    @property
    def plain_folders(self) -> Folders | None:
        """The folders, if the library may open their files itself."""
        return self.folders if self.folders is not None and self.folders.is_plain() else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rows":
        return self

    def read(self, index: int, id_: object) -> Any:
        try:
            return self.dataset[index]
        except Exception as error:
            raise _unreadable(id_, error) from error

    def places(self, row: Any, id_: object) -> tuple[Any, Any]:
        try:
            return find(row, *self.keys)
        except UnlearningError as error:
            raise _unreadable(id_, error) from error

    def split(self, row: Any, index: int, id_: object) -> tuple[Any, Label]:
        """A row's input, marked if it may be a sequence of any length, and its label."""
        input_at, label_at = self.places(row, id_)
        inputs = row[input_at]
        if input_at in TOKEN_KEYS or self.is_padded:
            inputs = Tokens(inputs) if input_at in TOKEN_KEYS else Alone(inputs)
        label = OtherTarget(missing(row)) if label_at is None else parse_label(row[label_at])
        if self.folders is None or not isinstance(label, int):
            return inputs, label
        with naming(id_):
            return inputs, self.folders.label(index, label)

    def rest(self, row: Any, label: Label) -> list[Any]:
        """What a model may learn from in a row, beside its input and a single class."""
        input_at, label_at = find(row, *self.keys)
        is_class = isinstance(label, int | str)
        if is_class and len(row) == 2:
            return []
        entries = dict(row) if isinstance(row, Mapping) else dict(enumerate(row))
        return [entries[at] for at in sorted(entries, key=str) if at != input_at and not (is_class and at == label_at)]

    def lasting(self, rest: list[Any], label: Label) -> list[Any]:
        """The part of that to fingerprint. Beside a usual label, ints and strings are indices and paths, which move."""
        has_usual_label = isinstance(label, int | str) and self.keys[1] is None
        return [value for value in rest if not (has_usual_label and isinstance(value, int | str))]

    def rebuild(self, row: Any, inputs: Any, label: int | None) -> Any:
        """The row with another input and, unless it is None, another label."""
        input_at, label_at = find(row, *self.keys)
        changes = {input_at: inputs} | ({} if label is None else {label_at: label})
        if isinstance(row, Mapping):
            return {**row, **changes}
        values = [changes.get(place, value) for place, value in enumerate(row)]
        return type(row)(*values) if hasattr(row, "_fields") else type(row)(values)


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
