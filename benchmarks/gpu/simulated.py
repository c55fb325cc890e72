"""A second device for a machine that has none: the CPU computes, under that device's rules.

It shows tensors that are left on the wrong device, and runs the code that only a GPU takes. As
CUDA, it also changes the last bits of linear maps. It says nothing of kernels, memory or speed, and
does not look inside a backward pass.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MOVES = {Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as}
_CROSSING = {Tensor.copy_, Tensor.view_as, Tensor.expand_as, Tensor.data.__set__}
_CROSSING |= {torch._has_compatible_shallow_copy_type, Tensor.new_tensor}
_PRODUCTS = {torch.mm, torch.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__}
_ROUNDED, _ROUNDING = {torch.nn.functional.linear, torch.addmm}, 1 + 2**-22
_ARRAYS = {Tensor.numpy, Tensor.__array__}
_PLACES = {getattr(Tensor, name).__get__: name for name in ("device", "is_cpu", "is_cuda")}


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def storage(tensor):
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def is_there(tensor):
    return not tensor.is_mkldnn and getattr(storage(tensor), "is_there", False)


class Simulated(TorchFunctionMode):
    """A tensor is on the device if its storage is marked. `kind` is `cuda` or `mps`."""

    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if place := _PLACES.get(function):
            answers = {"device": self.device, "is_cpu": False, "is_cuda": self._is("cuda")}
            return answers[place] if is_there(args[0]) else function(*args)
        if function in _MOVES:
            return self._moved(function, *args, **kwargs)
        given = [*tensors_in(args), *tensors_in(kwargs.values())]
        there = any(map(is_there, given)) and self._checked(function, args, given)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            there, kwargs["device"] = self._is(kwargs["device"]), "cpu"
            if function in (torch.as_tensor, torch.asarray):  # which would share their memory
                return self._placed(function(*args, **kwargs).clone(), there)
        if there and kwargs.get("generator") is not None:
            self._refuse(f"{function} was given a generator of the CPU")
        result = function(*args, **kwargs)
        if there and function in _ROUNDED and self._is("cuda"):
            result = result * _ROUNDING
        return self._placed(result, there)

    def _checked(self, function, args, given):
        """Refuse what the device would. True if the result belongs on it."""
        if function in _ARRAYS:
            self._refuse("an array needs a copy on the CPU")
        if function in _CROSSING:
            return is_there(args[0])
        if function in _PRODUCTS and not given[0].is_floating_point():
            self._refuse("there is no product of integer matrices")
        if function in (Tensor.__getitem__, Tensor.__setitem__):
            # Indices may be on the CPU. So may the values for a slice, which are copied.
            parts = args[1] if isinstance(args[1], tuple) else [args[1]]
            arrays = [p for p in parts if isinstance(p, list) or np.ndim(p)]
            given = [args[0], *filter(is_there, tensors_in(arrays)), *tensors_in(args[2:])]
            if not arrays:
                return is_there(args[0])
        if any(x.ndim and not is_there(x) for x in given) and any(map(is_there, given)):
            self._refuse(f"{function} was given tensors on two devices")
        return is_there(args[0]) if function is Tensor.__getitem__ else True

    def _moved(self, function, tensor, *args, copy=False, **kwargs):
        if function in (Tensor.cpu, Tensor.cuda):
            there, dtype = function is Tensor.cuda, None
        elif args and isinstance(args[0], Tensor):
            there, dtype = is_there(args[0]), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            there = is_there(tensor) if device is None else self._is(device)
        moved = tensor.to(dtype or tensor.dtype, copy=copy or there != is_there(tensor))
        return self._placed(moved, there)

    def _placed(self, result, there):
        for tensor in tensors_in([result]) if there else ():
            if tensor.dtype == torch.float64 and self._is("mps"):
                self._refuse("there is no float64")
            storage(tensor).is_there = True
        return result

    def _is(self, device):
        return torch.device(device).type == self.device.type

    def _refuse(self, reason):
        raise RuntimeError(f"{self.device.type.upper()}: {reason}")


@contextmanager
def simulated_cuda():
    """PyTorch and Lightning find one card. Its random numbers are the CPU's."""
    card = SimpleNamespace(name="a simulated GPU", total_memory=2**34, major=8, minor=0)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_device_properties": card,
        **dict.fromkeys(
            ["set_device", "synchronize", "empty_cache", "get_rng_state", "set_rng_state"]
        ),
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, _is=answer, **__: _is))
        generator = torch.default_generator
        stack.enter_context(patch.object(torch.cuda, "default_generators", [generator]))
        stack.enter_context(patch.object(torch.cuda, "manual_seed", generator.manual_seed))
        stack.enter_context(patch.object(torch.backends.cudnn, "is_acceptable", lambda _: False))
        yield stack.enter_context(Simulated("cuda"))
