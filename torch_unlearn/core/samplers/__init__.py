"""The samplers, which pick the core, and the functions that run one."""

from torch_unlearn.core.describe import describe
from torch_unlearn.core.samplers.base import Budgeted, Sampler, query, resolve
from torch_unlearn.core.samplers.bbq import BBQ
from torch_unlearn.core.samplers.choice import Choice, choose_core
from torch_unlearn.core.samplers.extension import extend_core
from torch_unlearn.core.samplers.general_bbq import GeneralBBQ
from torch_unlearn.core.samplers.uniform import Uniform

__all__ = [
    "BBQ",
    "Budgeted",
    "Choice",
    "GeneralBBQ",
    "Sampler",
    "Uniform",
    "choose_core",
    "describe",
    "extend_core",
    "query",
    "resolve",
]
