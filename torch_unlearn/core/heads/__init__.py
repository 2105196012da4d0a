"""The heads, and how one is found again from a saved state. A new head is one file and one entry in `BUILT_IN`."""

from typing import Any

from torch import Tensor

from torch_unlearn.core.heads.head import FittedHead, Head, Oracle, OracleHead
from torch_unlearn.core.heads.kernel import KernelRidge
from torch_unlearn.core.heads.random_features import RandomFeatures
from torch_unlearn.core.heads.ridge import Ridge
from torch_unlearn.core.heads.standardized import Standardized
from torch_unlearn.errors import UnlearningError

__all__ = [
    "BUILT_IN",
    "FittedHead",
    "Head",
    "KernelRidge",
    "Oracle",
    "RandomFeatures",
    "Ridge",
    "Standardized",
    "as_head",
    "saved_head",
]

BUILT_IN = {kind.__name__: kind for kind in (Ridge, RandomFeatures, KernelRidge)}


def as_head(head: Any) -> Head:
    """A head as it is, or the head that an oracle makes."""
    if isinstance(head, type) or not (isinstance(head, Head) or hasattr(head, "fit")):
        raise UnlearningError(f"{head!r} is not a head. Pass one such as Ridge() or RandomFeatures().")
    return head if isinstance(head, Head) else OracleHead(head)


def saved_head(state: dict[str, Tensor], settings: dict[str, Any], given: Head | None) -> Head:
    """The head that a state was fitted with: the `given` one, which must match, or else a built-in one by name."""
    if "column_mean" in state:
        inner = {name: tensor for name, tensor in state.items() if name != "column_mean"}
        return Standardized(saved_head(inner, settings, given.head if isinstance(given, Standardized) else given))
    # Beside weights, the settings' oracle is only the sampler's.
    name = _name(settings | {"oracle": None} if "weight" in state else settings)
    if given is None and name["name"] in BUILT_IN:
        return as_head(BUILT_IN[name.pop("name")](**name))
    if given is None or _name(given.settings()) != name:
        raise UnlearningError(
            f"The state was fitted with {name}, and this classifier's head differs. "
            "Build the classifier with the same `head`, or a sampler with the same oracle."
        )
    return given


def _name(settings: dict[str, Any]) -> dict[str, Any]:
    return dict(settings.get("head") or settings.get("oracle") or {"name": "Ridge"})
