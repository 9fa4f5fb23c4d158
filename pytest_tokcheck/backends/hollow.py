"""Run a torch model of any size without its weights. Importing this imports torch.

Every parameter is one number, expanded to its real shape. Ids, masks and small activations are computed, so lookups and
padding behave as they really do. Of large activations, only the shapes are.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from pytest_tokcheck.backends.private import dispatch_mode, map_leaves, without_initial_weights
from pytest_tokcheck.backends.torch_model import own_random_state

_aten = torch.ops.aten
_LARGE = 2**20  # values of an activation
_LARGE_AT_BUILD = 2**12
_AFFORDABLE = 2**25
_RANK = 8
_FACTORIES = {_aten.empty, _aten.zeros, _aten.ones, _aten.full, _aten.rand, _aten.randn}
# On the meta device, these would not notice an index that is out of range.
_LOOKUPS = {_aten.index, _aten.index_put, _aten.index_put_, _aten.masked_scatter, _aten.masked_scatter_, _aten.gather}


def tensor(shape: Sequence[int], value: float = 0.02, dtype: Any = torch.float32) -> Any:
    return torch.full((), value if dtype.is_floating_point else 0, dtype=dtype).expand(tuple(shape))


def _is_hollow(value: Any) -> bool:
    return bool(value.numel() > 1 and value.untyped_storage().nbytes() == value.element_size())


@cache
def _waves(rows: int, columns: int) -> Any:
    """Fixed numbers without a pattern that matters."""
    return torch.sin(torch.arange(1, rows + 1.0)[:, None] * torch.arange(1, columns + 1.0).sqrt() * 1.7)


def _project(values: Any, width: int) -> Any:
    """Stands in for a product with a weight matrix."""
    rows, depth = values.shape
    if max(rows * width, values.numel()) > _LARGE:
        return tensor((rows, width), dtype=values.dtype)
    narrow = torch.tanh(values.float() @ _waves(depth, _RANK) / math.sqrt(depth))
    return (narrow @ _waves(width, _RANK).T / 2).to(values.dtype)


def _embed(table: Any, ids: Any) -> Any:
    torch.embedding(table[:, :1], ids)  # raises for an id without a row
    if ids.numel() * table.shape[1] > _LARGE:
        return tensor((*ids.shape, table.shape[1]), dtype=table.dtype)
    return torch.sin((ids[..., None] + 1.0) * _waves(1, table.shape[1])[0] + table.shape[0]).to(table.dtype)


def _shapes_only(operation: Any, args: Any, kwargs: Any, large: int) -> Any:
    def to_meta(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        return torch.device("meta") if isinstance(value, torch.device) else value

    def from_meta(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        filled = tensor(value.shape, dtype=value.dtype)
        return filled if value.numel() > large else filled.clone()

    return map_leaves(from_meta, operation(*map_leaves(to_meta, args), **map_leaves(to_meta, kwargs)))


def _dispatch(operation: Any, args: Any, kwargs: Any, large: int) -> Any:
    kind = operation.overloadpacket
    if operation.is_view:
        return operation(*args, **kwargs)
    if kind in _FACTORIES:
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        is_large = dtype.is_floating_point and math.prod(args[0]) > large and str(kwargs.get("device")) != "meta"
        return tensor(args[0], dtype=dtype) if is_large else operation(*args, **kwargs)
    if kind is _aten.embedding and _is_hollow(args[0]):
        return _embed(args[0], args[1])
    if kind in (_aten.mm, _aten.addmm) and _is_hollow(args[-1]) and args[-2].shape[1] == args[-1].shape[0]:
        return _project(args[-2], args[-1].shape[1])
    if kind.__name__ == "_grouped_mm" and (args[0].ndim, args[1].ndim) == (2, 3):  # a mixture of experts
        return _project(args[0], args[1].shape[2])
    return _by_size(operation, args, kwargs, large)


def _by_size(operation: Any, args: Any, kwargs: Any, large: int) -> Any:
    kind = operation.overloadpacket
    flat = [each for arg in (*args, *kwargs.values()) for each in (arg if isinstance(arg, list | tuple) else [arg])]
    tensors = [each for each in flat if isinstance(each, torch.Tensor)]
    if any(each.is_meta for each in tensors):
        return operation(*args, **kwargs)
    largest = max((each.numel() for each in tensors if each.is_floating_point()), default=0)
    is_in_place = kind.__name__.endswith("_") and bool(tensors)
    if kind in _LOOKUPS and largest <= _AFFORDABLE:
        if is_in_place and _is_hollow(tensors[0]):
            operation(args[0].contiguous(), *args[1:], **kwargs)
            return args[0]
        return operation(*args, **kwargs)
    if is_in_place and (largest > large or _is_hollow(tensors[0])):
        return args[0]
    if largest > large or kind is _aten.convolution:
        try:
            return _shapes_only(operation, args, kwargs, large)
        except (RuntimeError, NotImplementedError):  # The real operation needs the values, or says best what is wrong.
            if largest > _AFFORDABLE:
                raise
    return operation(*args, **kwargs)


@contextmanager
def running(large: int = _LARGE) -> Iterator[None]:
    mode = dispatch_mode(lambda operation, args, kwargs: _dispatch(operation, args, kwargs, large))
    with torch.no_grad(), own_random_state("cpu"), mode:
        yield


@contextmanager
def building() -> Iterator[None]:
    with without_initial_weights(), running(_LARGE_AT_BUILD):
        yield


def empty_out(model: Any) -> Any:
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = tensor(parameter.shape, 1.0 if parameter.ndim == 1 else 0.02)
    return model.eval()


@contextmanager
def without_repeated_layers(model: Any) -> Iterator[None]:
    """A layer that is built like an earlier one of its stack hands on what it is given."""
    stacks = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList) and len(each) > 2]
    layers = [layer for stack in stacks for layer in stack]
    for stack in stacks:
        last: list[Any] = []  # the latest output of a layer that kept its input's shape
        seen = set()
        for layer in stack:
            build = _build_of(layer)
            layer.forward = _forward(layer.forward, last, is_repeat=build in seen)
            seen.add(build)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _build_of(layer: Any) -> str:
    switches = [[value for value in vars(each).values() if isinstance(value, bool | str)] for each in layer.modules()]
    return repr((type(layer), [parameter.shape for parameter in layer.parameters()], switches))


def _forward(real: Callable[..., Any], last: list[Any], *, is_repeat: bool) -> Callable[..., Any]:
    def states(output: Any) -> Any:
        return output[0] if isinstance(output, tuple) and output else output

    def forward(*args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("hidden_states")
        if is_repeat and last and states(last[0]) is given:
            return last[0]
        output = real(*args, **kwargs)
        last[:] = [output] * (getattr(states(output), "shape", 0) == getattr(given, "shape", 1))
        return output

    return forward
