"""An emulation of Apple's GPU on the CPU. It has that device's rules, and not its kernels.

A tensor that is sent to "mps" stays where it is and is marked. It then says that it is on "mps", cannot be float64,
cannot become an array, and cannot meet a tensor that is on the CPU.
"""

import contextlib
import weakref
from unittest import mock

import torch
from lightning.fabric.accelerators import MPSAccelerator as FabricAccelerator
from lightning.pytorch.accelerators import MPSAccelerator
from torch import Tensor
from torch.overrides import TorchFunctionMode

MPS = torch.device("mps", 0)
MAY_MIX = ("to", "copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type", "backward")


def tensors_in(thing):
    if isinstance(thing, dict | list | tuple):
        return [found for part in (thing.values() if isinstance(thing, dict) else thing) for found in tensors_in(part)]
    return [thing] if isinstance(thing, Tensor) else []


def device_type(value):
    name = str(value).partition(":")[0] if isinstance(value, str | torch.device) else None
    return name if name in ("cpu", "mps") else None


class Mac(TorchFunctionMode):
    """`calls` has the names of the functions that ran on the device."""

    def __init__(self):
        super().__init__()
        self.marked, self.calls = weakref.WeakSet(), set()

    def holds(self, tensor):
        return tensor.untyped_storage() in self.marked

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        if name in ("device", "_parse_to") and not tensors_in(args):
            return function(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        on_device = [tensor for tensor in inputs if self.holds(tensor)]
        if on_device and name in ("device", "is_cpu"):
            return MPS if name == "device" else False
        if on_device and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert mps:0 device type tensor to numpy")
        if on_device and name not in MAY_MIX and any(tensor.ndim and not self.holds(tensor) for tensor in inputs):
            raise RuntimeError(f"{name} found tensors on two devices, mps:0 and cpu")

        named = next(filter(None, map(device_type, (*args, *kwargs.values()))), "cpu" if name == "cpu" else None)
        args = ["cpu" if device_type(value) else value for value in args]
        kwargs = {key: "cpu" if device_type(value) else value for key, value in kwargs.items()}
        result = function(*args, **kwargs)
        if not (on_device or named == "mps") or name == "copy_":
            return result
        goes_to_device = named != "cpu" and (named == "mps" or name != "to" or self.holds(inputs[-1]))
        if (
            inputs
            and isinstance(result, Tensor)
            and goes_to_device != self.holds(inputs[0])
            and (named or name == "to")
        ):
            result = result.clone()
        for tensor in tensors_in(result) if goes_to_device else ():
            if tensor.dtype == torch.float64:
                raise TypeError(f"{name}: the MPS framework doesn't support float64")
            self.marked.add(tensor.untyped_storage())
            self.calls.add(name)
        return result


@contextlib.contextmanager
def emulated():
    with (
        mock.patch.object(FabricAccelerator, "is_available", return_value=True),
        mock.patch.object(MPSAccelerator, "is_available", return_value=True),
        Mac() as mac,
    ):
        yield mac
