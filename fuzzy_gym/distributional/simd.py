"""Eight float32 values that a kernel adds and multiplies as one.

A row of the adaptive table is a value and a few slopes. LLVM leaves loops that short scalar, so
the kernels use explicit SIMD vectors. LLVM splits them to fit a CPU with narrower registers;
wider ones would have an Intel core slow everything else down, the environment included.
Each function's Python body defines what it does, and is what runs under NUMBA_DISABLE_JIT.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

WIDTH = 8
_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, WIDTH)


def padded_zeros(*shape: int) -> np.ndarray:
    """Zeros whose last axis is rounded up to whole vectors, each within one cache line."""
    shape = (*shape[:-1], math.ceil(shape[-1] / WIDTH) * WIDTH)
    memory = np.zeros(math.prod(shape) + WIDTH, np.float32)
    start = -memory.ctypes.data // memory.itemsize % WIDTH
    return memory[start : start + math.prod(shape)].reshape(shape)


def load(array: np.ndarray, index: tuple[int, ...]) -> Any:
    """The vector that starts at `index` and runs along the last axis."""
    return array[index[:-1]][index[-1] : index[-1] + WIDTH].copy()


def store(array: np.ndarray, index: tuple[int, ...], vector: Any) -> None:
    array[index[:-1]][index[-1] : index[-1] + WIDTH] = vector


def repeat(value: Any) -> Any:
    return np.full(WIDTH, value, np.float32)


def total(vector: Any) -> Any:
    return vector.sum()


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        super().__init__(manager, lanes, _VECTOR)


def _holds_vectors(array: Any) -> bool:
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.layout == "C"


type_callable(load)(lambda _: lambda array, index: _Lanes() if _holds_vectors(array) else None)
type_callable(store)(
    lambda _: lambda array, index, _: types.none if _holds_vectors(array) else None
)
type_callable(repeat)(lambda _: lambda value: _Lanes())
type_callable(total)(lambda _: lambda vector: types.float32)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type, index_types = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    index = [
        context.cast(builder, value, kind, types.intp)
        for value, kind in zip(
            cgutils.unpack_tuple(builder, arguments[1]), index_types, strict=True
        )
    ]
    first = cgutils.get_item_pointer(
        context, builder, array_type, array, index, boundscheck=context.enable_boundscheck
    )
    return builder.bitcast(first, _VECTOR.as_pointer())


@lower_builtin(load, types.Array, types.BaseTuple)
def _load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.load(_address(context, builder, signature, arguments), align=4)


@lower_builtin(store, types.Array, types.BaseTuple, _Lanes)
def _store(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)
    return context.get_dummy_value()


@lower_builtin(repeat, types.Number)
def _repeat(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    value = context.cast(builder, arguments[0], signature.args[0], types.float32)
    first = builder.insert_element(_VECTOR(None), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, WIDTH)(None))


@lower_builtin(total, _Lanes)
def _total(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    reduce = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(_FLOAT, [_FLOAT, _VECTOR]),
        f"llvm.vector.reduce.fadd.v{WIDTH}f32",
    )
    return builder.call(reduce, [_FLOAT(-0.0), arguments[0]], fastmath=("reassoc",))


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda a, b: a if a == b == _Lanes() else None)

    @lower_builtin(operation, _Lanes, _Lanes)
    def _apply(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=("contract",))


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
