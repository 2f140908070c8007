"""Each CUDA kernel of PyTorch is replaced by its CPU kernel, queued on PyTorch's current stream.

The allocator, streams, events, plain copies, views, autograd and DLPack stay PyTorch's own. Like a
real kernel, a queued one knows only addresses, and keeps no tensor alive.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from . import host

_WITHOUT_KERNELS = {
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("record_stream", "_local_scalar_dense", "_fused_sdp_choice"),
}
_NEED_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_TAKE_HOST_INDICES = ("index", "_index_put_impl_")

_library = torch.library.Library("aten", "IMPL")


@dataclass(frozen=True)
class Place:
    """Where the elements of a CUDA tensor lie."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    conjugated: bool
    negated: bool

    @classmethod
    def of(cls, x: torch.Tensor) -> "Place":
        return cls(x.data_ptr(), tuple(x.shape), x.stride(), x.dtype, x.is_conj(), x.is_neg())

    def _span(self) -> int:
        steps = sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else steps + 1

    def _over(self, elements: torch.Tensor) -> torch.Tensor:
        view = elements.as_strided(self.shape, self.strides)
        torch._C._set_conj(view, self.conjugated)
        torch._C._set_neg(view, self.negated)
        return view

    def blank(self) -> torch.Tensor:
        """A host tensor of zeros with this layout."""
        return self._over(torch.zeros(self._span(), dtype=self.dtype, device="cpu"))

    def view(self) -> torch.Tensor:
        """A host tensor on this very memory."""
        if not self._span():
            return self.blank()
        memory = host.bytes_at(self.address, self._span() * self.dtype.itemsize)
        return self._over(torch.frombuffer(memory, dtype=self.dtype))


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map(function, item) for item in value]
    return function(value)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _map(found.append, value)
    return found


def _as_queued(value: Any) -> Any:
    """What a launch keeps of an argument."""
    if isinstance(value, torch.Tensor):
        return Place.of(value) if value.is_cuda else value.detach().clone()
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch.Generator) else value


def _device_of(op: Any, leaves: list[Any]) -> torch.device:
    lenient = op.overloadpacket.__name__ in _TAKE_HOST_INDICES
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    devices = {x.device for x in tensors if x.is_cuda or (x.ndim and not lenient)}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")
    return devices.pop() if devices else next(x for x in leaves if isinstance(x, torch.device))


def _next_seed(leaves: list[Any]) -> int:
    usual = torch.cuda.default_generators[torch.cuda.current_device()]
    generator = next((x for x in leaves if isinstance(x, torch.Generator)), usual)
    generator.set_offset(generator.get_offset() + 4)
    return hash((generator.initial_seed(), generator.get_offset())) % 2**32


def _call_on_host(op: Any, arguments: Any, seed: int | None) -> Any:
    positional, named = arguments
    declared = zip(op._schema.arguments, positional, strict=False)
    if any(str(a.type) == "Tensor" and isinstance(x, int | float | complex) for a, x in declared):
        op = op.overloadpacket  # a number that the caller had wrapped arrives as a number again
    with torch.random.fork_rng(devices=[], enabled=seed is not None), torch.no_grad():
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        return op(*positional, **named)


def _opened(queued: Any, how: Callable[[Place], torch.Tensor]) -> Any:
    return _map(lambda x: how(x) if isinstance(x, Place) else x, queued)


def _rehearse(op: Any, queued: Any, seed: int | None) -> tuple[Any, Any]:
    """Runs the op on stand-ins for its arguments, to learn its results' layouts and its errors."""
    if not _NEED_VALUES & set(op.tags):
        blanks = _opened(queued, lambda place: place.blank())
        try:
            return blanks, _call_on_host(op, blanks, seed)
        except (RuntimeError, IndexError):  # zeros may be the cause
            pass
    torch.cuda.current_stream().synchronize()
    copies = _opened(queued, lambda place: place.blank().copy_(place.view()))
    return copies, _call_on_host(op, copies, seed)


def _launch(op: Any, device: torch.device, arguments: tuple[Any, Any]) -> Any:
    leaves = _leaves(arguments)
    seed = _next_seed(leaves) if torch.Tag.nondeterministic_seeded in op.tags else None
    doubles, sketch = _rehearse(op, _map(_as_queued, arguments), seed)
    real = {}
    for double, x in zip(_leaves(doubles), leaves, strict=True):
        if isinstance(x, torch.Tensor):
            resized = double.shape != x.shape  # an `out=` argument
            real[id(double)] = x.resize_(double.shape) if resized else x

    def allocate(like: Any) -> Any:
        if not isinstance(like, torch.Tensor):
            return like
        if id(like) in real:
            return real[id(like)]
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)

    results = _map(allocate, sketch)
    queued = _map(_as_queued, arguments)
    new = [
        id(like) not in real and _as_queued(x)
        for like, x in zip(*map(_leaves, (sketch, results)), strict=True)
    ]

    def kernel() -> None:
        values = _call_on_host(op, _opened(queued, Place.view), seed)
        for place, value in zip(new, _leaves(values), strict=True):
            if isinstance(place, Place):
                place.view().copy_(value)

    host.queue(torch.cuda.current_stream().cuda_stream, kernel)
    return tuple(results) if isinstance(sketch, tuple) else results


def _substitute(op: Any, *positional: Any, **named: Any) -> Any:
    device = _device_of(op, _leaves((positional, named)))
    with torch.cuda.device(device):
        return _launch(op, device, (positional, named))


def _copy(own: Any, keys: Any, to: Any, source: Any, non_blocking: bool = False) -> Any:
    """PyTorch's own copy where that is a memcpy, or is made of memcpys and further copies."""
    alike = _as_layout(to) == _as_layout(source) and to.is_contiguous()
    if alike or not (to.is_cuda and source.is_cuda and to.numel()):
        return own.call_boxed(keys, to, source, non_blocking)
    if to.device == source.device:
        return _substitute(torch.ops.aten.copy_.default, to, source)
    here, there = (torch.empty(to.shape, dtype=to.dtype, device=x.device) for x in (source, to))
    return to.copy_(there.copy_(here.copy_(source)))


def _as_layout(x: torch.Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.is_contiguous(), x.is_conj(), x.is_neg()


def _by_name(name: str, overload: str, *positional: Any, **named: Any) -> Any:
    return _substitute(getattr(getattr(torch.ops.aten, name), overload), *positional, **named)


def install() -> None:
    own_copy = torch.library.get_kernel("aten::copy_", "CUDA")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, full_name = qualified.partition("::")
            name, _, overload = full_name.partition(".")
            if namespace == "aten" and name not in _WITHOUT_KERNELS:
                _library.impl(full_name, partial(_by_name, name, overload or "default"), "CUDA")
        _library.impl("copy_", partial(_copy, own_copy), "CUDA", with_keyset=True)
    # These have no CPU kernel of the same name.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
