"""The user's choice of how a core is selected."""

from contextlib import ExitStack

from lightning.pytorch import Callback, Trainer
from torch import nn

from torch_unlearn.core.labels import MULTICLASS, check_task
from torch_unlearn.core.limits import check_count
from torch_unlearn.core.samplers.general_bbq import GeneralBBQ
from torch_unlearn.core.samplers.sampler import Sampler, resolve
from torch_unlearn.data.text import as_encoder
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning import _compat


class Sampling(Callback):
    """The settings of `SelectiveSampling`, whose docstring has the arguments.

    Attributes:
        fit_scope: Puts back the process-wide switches that the fit in progress has changed.
    """

    def __init__(
        self,
        sampler: Sampler | None = None,
        encoder: nn.Module | None = None,
        seed: int | None = None,
        *,
        task: str = MULTICLASS,
        deterministic: bool = True,
    ) -> None:
        self.sampler = GeneralBBQ() if sampler is None else sampler
        resolve(self.sampler, 1)
        check_task(task)
        self.task, self.deterministic = task, deterministic
        self.encoder = as_encoder(encoder)
        self.seed: int = getattr(self.sampler, "seed", 0) if seed is None else seed
        check_count(self.seed, "The seed", least=0)
        self.fit_scope = ExitStack()


def sampling_of(trainer: Trainer) -> Sampling:
    found = [callback for callback in _compat.callbacks(trainer) if isinstance(callback, Sampling)]
    if len(found) > 1:
        raise UnlearningError(f"The Trainer has {len(found)} SelectiveSampling callbacks. Keep one.")
    if not found:
        raise UnlearningError("UnlearningDataModule needs a core. Add SelectiveSampling() to the Trainer's callbacks.")
    return found[0]
