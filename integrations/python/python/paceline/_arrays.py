"""NumPy arrays on their way to and from the native module."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._errors import InvalidError, UnsupportedTensorError

Array = NDArray[Any]
Spans = list[tuple[str, tuple[int, int]]]


class Tensors(Protocol):
    """One version of the weights: a native snapshot, or what a client has pulled."""

    def tensor(self, name: str) -> tuple[int, list[int], str]:
        """A tensor's address, shape and type."""

    def stamp(self, name: str) -> tuple[int, int]:
        """What is equal for two versions only if they hold the same values of a tensor."""


def span(array: Array) -> tuple[int, int]:
    """The memory of a dense array. The caller keeps the array until the native call returns."""
    return array.ctypes.data, array.nbytes


def spans(arrays: Mapping[str, Array]) -> Spans:
    return [(name, span(array)) for name, array in arrays.items()]


def dense(name: str, values: ArrayLike) -> Array:
    """`values` as a store holds them: aligned, in row-major order, and with floats as float32."""
    array = np.asarray(values)
    if array.dtype.kind not in "fiub":
        raise UnsupportedTensorError(f"{name!r} is {array.dtype}, expected real numbers")
    dtype = np.float32 if array.dtype.kind == "f" else array.dtype.newbyteorder("=")
    return np.require(array, dtype, ["C", "A"])


def fitted(snapshot: Tensors, name: str, values: ArrayLike) -> Array:
    """`values` in the type of the tensor `name`, whose shape they must have."""
    _, shape, dtype = snapshot.tensor(name)
    array = dense(name, values)
    if list(array.shape) != shape:
        raise InvalidError(f"{name!r} is given the shape {array.shape}, and has {tuple(shape)}")
    converted = array.astype(dtype, copy=False)
    if dtype != "float32" and not np.array_equal(converted, array):
        raise InvalidError(f"{name!r} is {dtype}, which cannot hold these values")
    return converted


def fitted_gradient(snapshot: Tensors, name: str, values: ArrayLike) -> Array:
    if snapshot.tensor(name)[2] != "float32":
        raise InvalidError(f"{name!r} holds no floats, and takes no gradient")
    return fitted(snapshot, name, values)


def fitted_push(
    snapshot: Tensors,
    gradients: Mapping[str, ArrayLike] | None,
    assign: Mapping[str, ArrayLike] | None,
) -> tuple[dict[str, Array], dict[str, Array]]:
    stepped = {name: fitted_gradient(snapshot, name, it) for name, it in (gradients or {}).items()}
    return stepped, {name: fitted(snapshot, name, it) for name, it in (assign or {}).items()}


class _Borrowed:
    """The base of a view: it keeps the snapshot, and so its memory, alive."""

    def __init__(self, snapshot: Tensors, name: str) -> None:
        self._snapshot, self._name = snapshot, name

    @property
    def __array_interface__(self) -> dict[str, Any]:
        address, shape, dtype = self._snapshot.tensor(self._name)
        data, typestr = (address, True), np.dtype(dtype).str
        return {"version": 3, "data": data, "shape": tuple(shape), "typestr": typestr}


def view(snapshot: Tensors, name: str) -> Array:
    """A tensor as a read-only array, with no copy."""
    return np.asarray(_Borrowed(snapshot, name))
