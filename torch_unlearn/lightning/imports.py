"""Telling a script on `pytorch_lightning` which import to change."""

from torch_unlearn.errors import UnlearningError


def refuse_other_lightning(*things: object) -> None:
    """Refuse objects of the package `pytorch_lightning`. It has classes of its own, which `lightning` does not know."""
    for kind in map(type, things):
        if any(base.__module__.startswith("pytorch_lightning.") for base in kind.__mro__):
            raise UnlearningError(
                f"{kind.__name__} comes from the package pytorch_lightning, whose classes do not work with those of "
                "lightning, which torch_unlearn uses. Replace `pytorch_lightning` by `lightning.pytorch` in every "
                "import, as in `import lightning.pytorch as pl`. The names are the same."
            )
