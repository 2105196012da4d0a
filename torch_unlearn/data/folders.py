"""The image folders behind a dataset: their files, their ids and their class names."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Dataset, Subset
from torchvision.datasets.folder import DatasetFolder, default_loader, pil_loader

from torch_unlearn.core.ids import Id
from torch_unlearn.data.pixels import PhotoLoader
from torch_unlearn.errors import UnlearningError

_PLAIN_READS = (Subset.__getitem__, ConcatDataset.__getitem__, DatasetFolder.__getitem__)


def is_folder(dataset: Any) -> bool:
    return all(hasattr(dataset, name) for name in ("root", "samples", "classes"))


def layers(dataset: Any) -> list[Any]:
    """A dataset and all that it is made of by `Subset` and `ConcatDataset`."""
    if isinstance(dataset, Subset):
        return [dataset, *layers(dataset.dataset)]
    parts = dataset.datasets if isinstance(dataset, ConcatDataset) else ()
    return [dataset, *(layer for part in parts for layer in layers(part))]


def leaves(dataset: Any) -> list[Any]:
    """The datasets under any `Subset` and `ConcatDataset`."""
    return [layer for layer in layers(dataset) if not isinstance(layer, Subset | ConcatDataset)]


def wrapped(dataset: Any) -> list[Any]:
    """The datasets that a dataset of the user's own reads from, in an order that only its code knows."""
    return [
        part for leaf in leaves(dataset) for part in getattr(leaf, "__dict__", {}).values() if isinstance(part, Dataset)
    ]


def leaf_places(dataset: Any, first: int = 0) -> NDArray[np.int64]:
    """For each example, the number of its leaf, counted from `first`, and its index in that leaf."""
    if isinstance(dataset, Subset):
        return leaf_places(dataset.dataset, first)[[int(index) for index in dataset.indices]]
    if not isinstance(dataset, ConcatDataset):
        return np.stack([np.full(len(dataset), first), np.arange(len(dataset))], axis=1)
    firsts = first + np.cumsum([0, *(len(leaves(part)) for part in dataset.datasets)])
    return np.concatenate([leaf_places(part, start) for part, start in zip(dataset.datasets, firsts, strict=False)])


def _class_names(folder: Any) -> dict[int, str] | None:
    """A folder's class names by number, or None where its numbers say more than its names."""
    # ImageNet's `classes` are lists of synonyms, and its folders are named by WordNet ids.
    numbers = getattr(folder, "wnid_to_idx", None) or getattr(folder, "class_to_idx", None)
    pairs = [(number, name) for name, number in numbers.items()] if isinstance(numbers, Mapping) else None
    pairs = pairs or list(enumerate(folder.classes))
    are_plain = all(isinstance(number, int) and number >= 0 and isinstance(name, str) for number, name in pairs)
    if not are_plain or len(dict(pairs)) < len(pairs) or getattr(folder, "target_transform", None) is not None:
        return None
    return dict(pairs)


def _prefixes(roots: list[Path]) -> list[str]:
    """For each root, as few of its last parts as tell the roots apart."""
    depth = 0
    while len({root.parts[::-1][:depth] for root in roots}) < len(set(roots)):
        depth += 1
    return ["".join(f"{part}/" for part in root.parts[::-1][:depth][::-1]) for root in roots]


def _relative(path: Any, root: Any) -> str:
    """A path below a root, with forward slashes."""
    below = str(path).removeprefix(f"{root}{os.sep}")
    # relpath takes longer than decoding a small image.
    return (
        (os.path.relpath(path, root) if below == str(path) else os.path.normpath(below))
        .replace(os.sep, "/")
        .lstrip("/")
    )


class Folders:
    """A dataset that consists of image folders, whole, in part or joined.

    Attributes:
        classes: The class names by number, or None if the labels are to be taken as they are.
    """

    def __init__(self, dataset: Any) -> None:
        self.folders, self._layers, self._places = leaves(dataset), layers(dataset), leaf_places(dataset)
        self.roots = [Path(folder.root).resolve() for folder in self.folders]
        # A folder's class numbers shift when a class is deleted, so its labels are read as names.
        self._names = [_class_names(folder) or {} for folder in self.folders]
        self.classes: list[str | None] | None = None
        if all(self._names) and all(names == self._names[0] for names in self._names):
            self.classes = [self._names[0].get(number) for number in range(max(self._names[0]) + 1)]
        elif all(self._names):
            self.classes = [*sorted({name for names in self._names for name in names.values()})]

    @classmethod
    def of(cls, dataset: Any) -> "Folders | None":
        """The folders of a dataset, if it has nothing else."""
        parts = leaves(dataset)
        found = cls(dataset) if all(map(is_folder, parts)) else None
        numberings = [names for part in parts if is_folder(part) and (names := _class_names(part))]
        pairs = {pair for names in numberings for pair in names.items()}
        if (found is None or found.classes is None) and len({name for _, name in pairs}) < len(pairs):
            raise UnlearningError(
                "The joined folders number their classes differently, and are joined with a dataset whose labels have "
                "no names, so one number would mean several classes. Give each folder a `target_transform`."
            )
        return found

    def _place(self, index: int) -> tuple[int, int]:
        leaf, inner = self._places[index].tolist()
        return leaf, inner

    def path(self, index: int) -> Any:
        leaf, inner = self._place(index)
        return self.folders[leaf].samples[inner][0]

    def label(self, index: int, number: int | None = None) -> int | str:
        """An example's label, given the number in its row or, without one, from the folder's list."""
        leaf, inner = self._place(index)
        number = self.folders[leaf].samples[inner][1] if number is None else number
        if self.classes is None:
            return number
        if number not in self._names[leaf]:
            raise UnlearningError(f"Its label {number!r} is not in the folder's class_to_idx. Add it there.")
        return self._names[leaf][number]

    def ids(self) -> list[Id] | None:
        """Paths below the roots, unless a folder is joined with itself, so that a path is no id."""
        prefixes = _prefixes(self.roots)
        ids: list[Id] = [
            prefixes[leaf] + _relative(self.path(index), self.folders[leaf].root)
            for index, leaf in enumerate(self._places[:, 0].tolist())
        ]
        return None if len(self.folders) > 1 and len(set(ids)) < len(ids) else ids

    def subjects(self) -> list[Id] | None:
        """The folders' own subjects."""
        owners: Sequence[Any] = [getattr(folder, "subjects", None) for folder in self.folders]
        without = [str(folder.root) for folder, own in zip(self.folders, owners, strict=True) if own is None]
        if len(without) == len(owners):
            return None
        if without:
            raise UnlearningError(
                f"The joined folder {without[0]} has no subjects and another has, so a request would miss its photos. "
                "Give it `subjects` too."
            )
        return [owners[leaf][inner] for leaf, inner in self._places.tolist()]

    def is_plain(self) -> bool:
        """Whether no code of the user's comes between a file and its row, so that the library may open the files."""
        reads_plainly = all(type(layer).__getitem__ in _PLAIN_READS for layer in self._layers)
        return reads_plainly and all(_loader(folder) is not None for folder in self.folders)

    def loader(self, index: int) -> PhotoLoader:
        """How a plain folder opens an example."""
        loader = _loader(self.folders[self._place(index)[0]])
        assert loader is not None
        return loader


def _loader(folder: Any) -> PhotoLoader | None:
    if folder.transform is not None or folder.target_transform is not None:
        return None
    if folder.loader in (default_loader, pil_loader):
        return PhotoLoader(as_torchvision=True)
    return folder.loader if type(folder.loader) is PhotoLoader else None
