"""torch's modes: whether code is being traced, and the process-wide switches that decide which CUDA kernels run."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import backends

T = TypeVar("T")


def is_tracing() -> bool:
    """Whether the code is being recorded as a graph, which cannot branch on a tensor's values."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def eager() -> AbstractContextManager[Any]:
    """Call a compiled model as it was written. Nothing has been compiled where the compiler was never imported."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def untraced(work: Callable[[], T]) -> T:
    """Run `work` for real, and keep it out of any graph. A solve in a graph would put the core into it."""
    if not is_tracing():
        return work()
    # Every tracer records its own thread alone.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def readable(module: object, names: Iterable[str]) -> list[str]:
    """The names for `dir`, without properties that would refuse. torch.jit.trace reads every name that it lists."""

    def answers(name: str) -> bool:
        with contextlib.suppress(RuntimeError):
            return not isinstance(getattr(type(module), name, None), property) or hasattr(module, name)
        return False

    return list(filter(answers, names))


NO_DETERMINISTIC_KERNEL = (
    "torch_unlearn trains with deterministic kernels on CUDA, so that a retraining can be verified. Replace the "
    "operation, or pass SelectiveSampling(deterministic=False): requests then still retrain, but not to the bit."
)


def _set(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Change a switch until the stack closes."""
    if (before := getattr(owner, name)) != value:
        stack.callback(setattr, owner, name, before)
        setattr(owner, name, value)


class _FeatureKernels(AbstractContextManager[None]):
    """Full float32, and kernels that are not picked by timing. Threads that serve a model share one change."""

    def __init__(self) -> None:
        self._lock, self._stack, self._users = threading.Lock(), ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            # A level without a setting of its own reads as the one above it. Going down changes only those with one.
            cudnn: Any = backends.cudnn
            for level in (backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn):
                _set(self._stack, level, "fp32_precision", "ieee")
            _set(self._stack, cudnn, "benchmark", False)
            _set(self._stack, cudnn, "deterministic", True)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


_FEATURE_KERNELS = _FeatureKernels()


def feature_kernels(device: torch.device) -> AbstractContextManager[None]:
    """The kernels of an encoder, whose features must not depend on how the process was set up for training."""
    return _FEATURE_KERNELS if device.type == "cuda" else nullcontext()


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Use deterministic kernels only. A user's own `deterministic="warn"` stands."""
    with ExitStack() as stack:
        _set(stack, backends.cudnn, "benchmark", False)
        if not torch.are_deterministic_algorithms_enabled():
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            stack.callback(torch.use_deterministic_algorithms, False, warn_only=warn_only)
            torch.use_deterministic_algorithms(True)
        yield


def cpu_matmul_precision() -> str:
    """How float32 products are rounded on a CPU."""
    mkldnn: Any = backends.mkldnn
    return str(mkldnn.matmul.fp32_precision).replace("none", "ieee")


def switches() -> dict[str, Any]:
    """The switches as they are now, for a run's record."""
    cudnn: Any = backends.cudnn
    is_on = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return {
        "deterministic": "warn" if is_on and only_warns else is_on,
        "benchmark": cudnn.benchmark,
        "tf32_matmul": backends.cuda.matmul.fp32_precision == "tf32",
        "tf32_conv": cudnn.conv.fp32_precision == "tf32",
        "tf32_rnn": cudnn.rnn.fp32_precision == "tf32",
    }
