"""Whole versions of a module for other processes, in shared memory."""

import weakref
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from .. import _native
from .._arrays import dense, spans
from .._errors import InvalidError, PublishError, UnsupportedTensorError
from .._publication import FOLDER, MAX_FOLLOWERS
from .._store import Receipt, StrPath
from ._module import as_array, named_tensors

# Each tensor's name, shape, type and offset in a slot.
_Layout = list[tuple[str, list[int], str, int]]


def _dense_tensors(model: Module) -> dict[str, Tensor]:
    if not isinstance(model, Module):
        raise InvalidError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    tensors = named_tensors(model)
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided:
            raise UnsupportedTensorError(f"{name!r} is {tensor.layout}, expected a dense tensor")
    return tensors


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _difference(tensors: dict[str, Tensor], layout: _Layout) -> str | None:
    """The first way in which a model's names or shapes are not the published ones."""
    if odd := sorted(tensors.keys() ^ {name for name, *_ in layout}):
        return f"{odd[0]!r} is {'not published' if odd[0] in tensors else 'not in the model'}"
    for name, shape, *_ in layout:
        if list(tensors[name].shape) != shape:
            return (
                f"{name!r} has the shape {list(tensors[name].shape)}, and is published as {shape}"
            )
    return None


class _Slot:
    """The base of a slot's views, which keeps its memory."""

    def __init__(self, memory: _native.SlotMemory) -> None:
        self._memory, (address, size) = memory, memory.span()
        data = (address, False)
        self.__array_interface__ = {"version": 3, "data": data, "shape": (size,), "typestr": "|u1"}


def _views(memory: _native.SlotMemory, layout: _Layout) -> list[Tensor]:
    """A tensor over each part of a slot, each with a storage of its own."""
    whole, views = np.asarray(_Slot(memory)), []
    with torch.inference_mode(False):
        for _, shape, type_name, offset in layout:
            dtype = getattr(torch, type_name)
            part = whole[offset:][: torch.Size(shape).numel() * dtype.itemsize]
            if len(part):
                views.append(torch.from_numpy(part).view(dtype).view(shape))
            else:
                views.append(torch.empty(shape, dtype=dtype, device="cpu"))
    return views


class Publisher:
    """Publishes the parameters and buffers of `model` under `name`, starting with version 0.

    The model may be on any device. With `dtype`, floats are published in that type, as
    `model.to(dtype)` would have them. It never waits for a follower. Closing it, or the end of the
    program, frees the name.
    """

    def __init__(
        self,
        name: str,
        model: Module,
        *,
        dtype: torch.dtype | None = None,
        max_followers: int = MAX_FOLLOWERS,
        folder: StrPath = FOLDER,
    ) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise InvalidError(f"dtype is {dtype!r}, expected a type of floats")
        tensors = []
        for key, tensor in _dense_tensors(model).items():
            published = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
            tensors.append((key, list(tensor.shape), _type_name(published)))
        self._model, self._native = model, _native.Publisher(name, tensors, max_followers, folder)
        self._close = weakref.finalize(self, self._native.close)
        self._layout = self._native.layout()
        self._slots: dict[tuple[int, int], list[Tensor]] = {}
        try:
            self.publish()
        except BaseException:
            self.close()
            raise

    def publish(self) -> int:
        """Publishes a copy of the model as it is now, and returns its version."""
        return self._native.publish(self._fill)

    def _fill(self, memory: _native.SlotMemory) -> None:
        tensors = _dense_tensors(self._model)
        if difference := _difference(tensors, self._layout):
            raise InvalidError(f"the model has changed its layout: {difference}")
        if memory.span() not in self._slots:
            self._slots[memory.span()] = _views(memory, self._layout)
        with torch.no_grad():
            for view, (name, *_) in zip(self._slots[memory.span()], self._layout, strict=True):
                view.copy_(tensors[name])

    def close(self) -> None:
        """Frees the name. Followers keep the versions that they hold."""
        self._close()
        self._slots.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Follower:
    """Makes `model` read the versions published under `name`, with no copy.

    It waits up to `timeout` seconds for a publisher, whose tensors must have the model's names,
    shapes and types. The model keeps one whole version until `refresh` or `wait_newer`, which
    change its values as an optimizer's step would: call them between passes. A write to the model
    stays in this process, and is dropped with its version. A forked child must refresh before it
    uses the model.
    """

    def __init__(
        self,
        name: str,
        model: Module,
        *,
        timeout: float = 60.0,
        folder: StrPath = FOLDER,
    ) -> None:
        tensors = _dense_tensors(model)
        self._native = _native.Follower(name, timeout, folder)
        self._layout = self._native.layout()
        # The version that the model reads, and its incarnation.
        self._bound: tuple[int, int] | None = None
        try:
            self._places = _places(model, tensors, self._layout)
        except BaseException:
            self._native.close()
            raise
        # Every version appears at the same addresses.
        self._views = _views(self._native.memory(), self._layout)
        self._addresses = [view.data_ptr() for view in self._views]
        self.refresh()

    def refresh(self) -> int:
        """Moves the model to the newest version, and returns that. It never waits.

        If the publisher is gone, the model keeps its version until there is a successor.
        """
        held = self._native.refresh()
        if held != self._bound:
            self._bind(held)
        return held[0]

    def wait_newer(self, timeout: float = 60.0) -> int:
        """As `refresh`, but sleeps up to `timeout` seconds until there is another version."""
        self._native.wait_newer(timeout)
        return self.refresh()

    def _tensors(self) -> list[Tensor]:
        return [table[key] for table, key in self._places]

    def _bind(self, held: tuple[int, int]) -> None:
        tensors = self._tensors()
        if list(map(Tensor.data_ptr, tensors)) != self._addresses:
            for tensor, view in zip(tensors, self._views, strict=True):
                tensor.data = view
        # So that a backward pass through the old weights is an error.
        torch.autograd.graph.increment_version(tensors)
        self._bound = held

    def push(
        self,
        *,
        keys: Iterable[tuple[int, int]] = (),
        max_staleness: int | None = None,
        timeout: float = 60.0,
    ) -> Receipt | None:
        """Sends the model's gradients to the published store, which applies them once or not at all.

        Returns None if `keys` were all done already. A parameter with no gradient sits out.
        """
        named = zip(self._layout, self._tensors(), strict=True)
        arrays = {
            name: dense(name, as_array(name, tensor.grad))
            for (name, *_), tensor in named
            if tensor.grad is not None
        }
        receipt = self._native.push(spans(arrays), list(keys), max_staleness, timeout)
        return None if receipt is None else Receipt(*receipt)

    @property
    def version(self) -> int | None:
        """The version that the model reads, or None after `close`."""
        return None if self._bound is None else self._bound[0]

    def is_publisher_alive(self) -> bool:
        """Whether the publisher of that version still lives."""
        return self._native.is_publisher_alive()

    def close(self) -> None:
        """Gives the model a copy of its version, and stops following."""
        self._bound, self._views = None, []
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _places(
    model: Module, tensors: dict[str, Tensor], layout: _Layout
) -> list[tuple[dict[str, Any], str]]:
    """For each published tensor, the table of the module that has it and its key there.

    A module may replace a buffer, so the tensor itself would not do.
    """
    if difference := _difference(tensors, layout):
        raise PublishError(f"the model has another layout: {difference}")
    tables: list[dict[str, Any]] = [
        table for module in model.modules() for table in (module._parameters, module._buffers)
    ]
    places = {id(tensor): (table, key) for table in tables for key, tensor in table.items()}
    for name, _, type_name, _ in layout:
        tensor = tensors[name]
        if _type_name(tensor.dtype) != type_name:
            types = f"{name!r} is {_type_name(tensor.dtype)}, and is published as {type_name}"
            raise PublishError(f"the model has another layout: {types}")
        if not tensor.is_cpu or id(tensor) not in places:
            raise UnsupportedTensorError(f"{name!r} is not a parameter or a buffer on the CPU")
    return [places[id(tensors[name])] for name, *_ in layout]
