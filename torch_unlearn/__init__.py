"""Exact machine unlearning for PyTorch Lightning: train on a small core, and erase from it on request."""

import importlib
from typing import TYPE_CHECKING, Any

from torch_unlearn.version import __version__ as __version__

if TYPE_CHECKING:
    from torch_unlearn.audit.report import audit_checkpoint as audit_checkpoint
    from torch_unlearn.checkpoint.derived import export_checkpoint as export_checkpoint
    from torch_unlearn.checkpoint.derived import verify_checkpoint as verify_checkpoint
    from torch_unlearn.checkpoint.forget import apply_requests as apply_requests
    from torch_unlearn.checkpoint.forget import extend_checkpoint as extend_checkpoint
    from torch_unlearn.checkpoint.forget import record_request as record_request
    from torch_unlearn.checkpoint.forget import reselect_checkpoint as reselect_checkpoint
    from torch_unlearn.checkpoint.forget import unlearn_checkpoint as unlearn_checkpoint
    from torch_unlearn.checkpoint.status import core_examples as core_examples
    from torch_unlearn.checkpoint.status import erasure_status as erasure_status
    from torch_unlearn.checkpoint.status import export_status as export_status
    from torch_unlearn.checkpoint.upkeep import recover_ledger as recover_ledger
    from torch_unlearn.core.classifier import CoreSetClassifier as CoreSetClassifier
    from torch_unlearn.core.heads import KernelRidge as KernelRidge
    from torch_unlearn.core.heads import Oracle as Oracle
    from torch_unlearn.core.heads import RandomFeatures as RandomFeatures
    from torch_unlearn.core.heads import Ridge as Ridge
    from torch_unlearn.core.pool import Pool as Pool
    from torch_unlearn.core.receipt import Receipt as Receipt
    from torch_unlearn.core.samplers.bbq import BBQ as BBQ
    from torch_unlearn.core.samplers.check import check_sampler as check_sampler
    from torch_unlearn.core.samplers.general_bbq import GeneralBBQ as GeneralBBQ
    from torch_unlearn.core.samplers.sampler import Budgeted as Budgeted
    from torch_unlearn.core.samplers.sampler import Sampler as Sampler
    from torch_unlearn.core.samplers.sampler import Uniform as Uniform
    from torch_unlearn.data.images import ImageFolder as ImageFolder
    from torch_unlearn.data.images import vision_dataset as vision_dataset
    from torch_unlearn.data.pretrained import PretrainedEncoder as PretrainedEncoder
    from torch_unlearn.data.text import TextEncoder as TextEncoder
    from torch_unlearn.errors import PendingError as PendingError
    from torch_unlearn.errors import UnlearningError as UnlearningError
    from torch_unlearn.lightning.callback import SelectiveSampling as SelectiveSampling
    from torch_unlearn.lightning.datamodule import UnlearningDataModule as UnlearningDataModule
    from torch_unlearn.lightning.image_classifier import ImageClassifier as ImageClassifier
    from torch_unlearn.lightning.linear_probe import LinearProbe as LinearProbe
    from torch_unlearn.planning.budgets import plan_budgets as plan_budgets

# Names load on first use, so that the classifier does not wait for Lightning, nor `--help` for torch.
_MODULES = {
    "audit.report": ["audit_checkpoint"],
    "checkpoint.derived": ["export_checkpoint", "verify_checkpoint"],
    "checkpoint.forget": [
        "apply_requests",
        "extend_checkpoint",
        "record_request",
        "reselect_checkpoint",
        "unlearn_checkpoint",
    ],
    "checkpoint.upkeep": ["recover_ledger"],
    "checkpoint.status": ["core_examples", "erasure_status", "export_status"],
    "core.classifier": ["CoreSetClassifier"],
    "core.samplers.check": ["check_sampler"],
    "core.heads": ["KernelRidge", "Oracle", "RandomFeatures", "Ridge"],
    "core.pool": ["Pool"],
    "core.receipt": ["Receipt"],
    "core.samplers.bbq": ["BBQ"],
    "core.samplers.general_bbq": ["GeneralBBQ"],
    "core.samplers.sampler": ["Budgeted", "Sampler", "Uniform"],
    "data.images": ["ImageFolder", "vision_dataset"],
    "data.pretrained": ["PretrainedEncoder"],
    "data.text": ["TextEncoder"],
    "errors": ["PendingError", "UnlearningError"],
    "lightning.callback": ["SelectiveSampling"],
    "lightning.datamodule": ["UnlearningDataModule"],
    "lightning.image_classifier": ["ImageClassifier"],
    "lightning.linear_probe": ["LinearProbe"],
    "planning.budgets": ["plan_budgets"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
