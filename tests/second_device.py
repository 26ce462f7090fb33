"""A second device on a machine that has only a CPU.

Tensors claim to be on "meta" and keep real values. As on a GPU, mixing them with CPU tensors
raises, and so does turning one into an array. `reads` counts the times the host waited for one.
"""

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("meta")
aten = torch.ops.aten
_CROSSING = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten._unique2, aten.allclose}
_NOT_DETERMINISTIC = {aten.median.dim, aten.nanmedian.dim, aten.kthvalue.default}
_NOT_DETERMINISTIC |= {aten.histc.default, aten.put.default, aten.put_.default}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        remote = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        remote.held = values
        return remote

    __module__ = "torch"  # by which Foolbox knows a tensor
    is_meta = False

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Remote({self.held})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise RuntimeError("used outside SecondDevice")


class SecondDevice(TorchDispatchMode):
    reads = 0

    def __enter__(self):
        self._literals = _Literals().__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._literals.__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, kind = dict(kwargs or {}), function.overloadpacket
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        remote = any(isinstance(each, Remote) for each in tensors)
        if remote and kind not in _CROSSING:
            if kind in _INDEXING and isinstance(args[0], Remote):  # indices may be on the CPU
                self.reads += any(i is not None and i.dtype == torch.bool for i in args[1])
                tensors = [args[0], *args[2:3]]
            if any(not isinstance(each, Remote) and each.ndim for each in tensors):
                raise RuntimeError(f"{function} got tensors on two devices")
        wanted = kwargs.get("device")
        stays = remote if wanted is None else wanted == DEVICE
        self.reads += remote and (kind in _WAITING or not stays)
        if wanted == DEVICE:
            kwargs["device"] = torch.device("cpu")
        plain = tree_map(lambda each: getattr(each, "held", each), (args, kwargs))
        result = function(*plain[0], **plain[1])
        if kind is aten.copy_:
            return args[0]
        if not stays:
            return result
        result = tree_map(lambda it: Remote(it) if isinstance(it, torch.Tensor) else it, result)
        if torch.Tag.inplace_view in function.tags:
            return return_and_correct_aliasing(function, args, kwargs, result)
        return args[0] if kind.__name__.endswith("_") else result


class _Literals(TorchFunctionMode):
    """`torch.tensor(values, device=...)` does not go through the dispatcher with its values."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        if function is torch.Tensor.__setitem__ and isinstance(args[2], bool | int | float):
            return function(*args[:2], torch.tensor(args[2], dtype=args[0].dtype))
        return function(*args, **kwargs)


class AsDefault(TorchFunctionMode):
    """What `torch.set_default_device` does, with the second device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in _device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = DEVICE
        return function(*args, **kwargs)


class Refusing(TorchDispatchMode):
    """Raises as MPS does on float64, and as CUDA does under deterministic algorithms."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        if any(each.dtype == torch.float64 and each.ndim for each in tensors):
            raise TypeError(f"{function}: the MPS framework doesn't support float64")
        is_sum = function.overloadpacket is aten.cumsum and tensors[0].is_floating_point()
        if is_sum or function in _NOT_DETERMINISTIC:
            raise RuntimeError(f"{function} does not have a deterministic implementation")
        return result


class TwoGpus(nn.Module):
    """`DataParallel` over the CPU and the second device, with replicas made as torch makes them."""

    def __init__(self, module):
        super().__init__()
        self.module = module
        self.eval()

    def forward(self, x):
        parts = zip(x.chunk(2), ("cpu", DEVICE), strict=False)
        return torch.cat([_replica(self.module, on)(part.to(on)).cpu() for part, on in parts])


def _replica(module, device):
    twin = module._replicate_for_data_parallel()
    twin._modules = {name: _replica(child, device) for name, child in module._modules.items()}
    for name, weight in module._parameters.items():
        setattr(twin, name, weight.to(device))
    return twin
