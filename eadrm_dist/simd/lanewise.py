"""Lets a Numba kernel call functions that are written for `Lanes`, and moves curves between arrays and lanes.

The kernel owns the control flow. A lanewise function is branch-free arithmetic on a workspace: a named tuple of arrays
whose last axis is the lanes. It is traced at compile time, so its Python loops are unrolled and one implementation
serves any number of parameters.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, typeof_impl, unbox

from eadrm_dist.core.points import FloatArray
from eadrm_dist.simd.compilation import kernel, kernel_helper
from eadrm_dist.simd.lanes import VECTOR_BYTES, Lanes, fence_select, get_lane_count


class StaticArgument:
    """A compile-time argument. A kernel is compiled once per `name`, so the name must determine the generated code."""

    name: str


class _StaticType(types.Dummy):
    """The Numba type of a `StaticArgument`. It holds only the name, so that the cache never pickles user objects."""

    arguments_by_name: ClassVar[dict[str, StaticArgument]] = {}

    def __init__(self, argument: StaticArgument) -> None:
        super().__init__(f"static[{argument.name}]")
        self.arguments_by_name[self.name] = argument


register_model(_StaticType)(models.OpaqueModel)
typeof_impl.register(StaticArgument)(lambda argument, _: _StaticType(argument))
unbox(_StaticType)(lambda _type, _object, call: NativeValue(call.context.get_dummy_value()))


def allocate_workspace[T: tuple](workspace_type: type[T], precision: Any, **shapes: tuple[int, ...]) -> T:
    """Allocate a zeroed workspace of dtype `precision`, with every vector aligned to a cache line.

    `shapes` gives each field's shape without the lane axis. A field that is not listed holds one vector.
    """
    field_shapes = [shapes.get(name, ()) for name in workspace_type._fields]  # type: ignore[attr-defined]
    layout, byte_count = _compute_layout(precision, *field_shapes)
    memory = np.zeros(byte_count + VECTOR_BYTES, np.uint8)
    padding = -memory.__array_interface__["data"][0] % VECTOR_BYTES
    return workspace_type(*[np.ndarray(shape, precision, memory, padding + offset) for offset, shape in layout])


@lru_cache(maxsize=256)
def _compute_layout(precision: Any, *shapes: tuple[int, ...]) -> tuple[list[tuple[int, tuple[int, ...]]], int]:
    """Return each array's byte offset and full shape, and the total number of bytes."""
    *offsets, byte_count = accumulate((math.prod(shape) * VECTOR_BYTES for shape in shapes), initial=0)
    full_shapes = [(*shape, get_lane_count(precision)) for shape in shapes]
    return list(zip(offsets, full_shapes, strict=True)), byte_count


class _Tracer:
    """Converts between a kernel's LLVM values and the Python objects that a lanewise function operates on."""

    def __init__(self, context: Any, builder: ir.IRBuilder, workspace_type: Any) -> None:
        self.context = context
        self.builder = builder
        self.workspace_type = workspace_type
        self.precision = workspace_type[0].dtype
        self.vector_type = ir.VectorType(context.get_value_type(self.precision), get_lane_count(self.precision.name))
        self.lane: ir.Value | None = None  # the lane index of a `single_lane` function

    def wrap_value(self, numba_type: Any, value: ir.Value) -> Any:
        """Wrap `value` according to its type. Floats and booleans are broadcast to lanes; integers remain indices."""
        if isinstance(numba_type, _StaticType):
            return numba_type.arguments_by_name[numba_type.name]
        if isinstance(numba_type, types.NamedTuple | types.NamedUniTuple):
            members = zip(numba_type.types, cgutils.unpack_tuple(self.builder, value), strict=True)
            fields = dict(zip(numba_type.fields, members, strict=True))
            if numba_type is not self.workspace_type:
                return SimpleNamespace({name: self.wrap_value(*member) for name, member in fields.items()})
            return _WorkspaceView(
                {
                    name: ArrayView(self, array_type, array, has_lanes=True)
                    for name, (array_type, array) in fields.items()
                }
            )
        if isinstance(numba_type, types.Array):
            return ArrayView(self, numba_type, value, has_lanes=False)
        if isinstance(numba_type, types.Boolean):
            return self.wrap_value(types.float64, self.builder.uitofp(value, ir.DoubleType())) > 0
        if isinstance(numba_type, types.Float):
            scalar = self.context.cast(self.builder, value, numba_type, self.precision)
            vector = self.builder.insert_element(self.vector_type(ir.Undefined), scalar, cgutils.int32_t(0))
            broadcast_mask = ir.VectorType(cgutils.int32_t, self.vector_type.count)(0)
            return Lanes(self.builder, self.builder.shuffle_vector(vector, vector, broadcast_mask))
        return self.context.cast(self.builder, value, numba_type, types.intp)

    def extract_scalar(self, lanes: Lanes, numba_type: types.Type) -> ir.Value:
        """Return the value that all `lanes` hold, cast to `numba_type`."""
        scalar = self.builder.extract_element(lanes.value, cgutils.int32_t(0))
        return self.context.cast(self.builder, scalar, self.precision, numba_type)


class ArrayView:
    """A C-contiguous array with its leading `indices` fixed. Indexing every axis but the lanes loads `Lanes`.

    An array outside the workspace has no lane axis, and its elements are broadcast.
    """

    def __init__(
        self, tracer: _Tracer, array_type: types.Array, value: ir.Value, has_lanes: bool, indices: tuple = ()
    ) -> None:
        if array_type.layout != "C":
            raise TypeError(f"A lanewise function needs C-contiguous arrays, got {array_type}.")
        self.tracer = tracer
        self.array_type = array_type
        self.value = value
        self.has_lanes = has_lanes
        self.indices = indices
        self.array = tracer.context.make_array(array_type)(tracer.context, tracer.builder, value)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(index.start or 0, index.stop)]
        return self._append_index(index).read()

    def __setitem__(self, index: Any, value: Any) -> None:
        self._append_index(index).write(value)

    def read(self) -> Any:
        """Load the element if every axis is indexed; otherwise return this view."""
        if len(self.indices) < self.array_type.ndim - self.has_lanes:
            return self
        value = self.tracer.builder.load(self._compute_pointer(), align=1)
        if self._is_vector:
            return Lanes(self.tracer.builder, value)
        return self.tracer.wrap_value(self.array_type.dtype, value)

    def write(self, value: Any) -> None:
        """Store `value`, which is `Lanes` or a sequence of values along the next axis."""
        if isinstance(value, Sequence):
            for index, item in enumerate(value):
                self[index] = item
        elif self._is_vector:
            self.tracer.builder.store(fence_select(value).value, self._compute_pointer(), align=1)
        else:
            self.tracer.builder.store(self.tracer.extract_scalar(value, self.array_type.dtype), self._compute_pointer())

    def sum_over(self, compute_summands: Callable[[Any], list[Lanes]]) -> list[Lanes]:
        """Emit a run-time loop over the next axis, and return the elementwise sum of `compute_summands(index)`."""
        builder = self.tracer.builder
        preheader = builder.basic_block
        accumulators = []
        with cgutils.for_range(builder, builder.extract_value(self.array.shape, len(self.indices))) as loop:
            for summand in compute_summands(loop.index):
                accumulator = cgutils.alloca_once(builder, self.tracer.vector_type)
                with builder.goto_block(preheader):
                    builder.store(self.tracer.vector_type(0.0), accumulator)
                builder.store((Lanes(builder, builder.load(accumulator)) + summand).value, accumulator)
                accumulators.append(accumulator)
        return [Lanes(builder, builder.load(accumulator)) for accumulator in accumulators]

    def for_each_index(self, loop_body: Callable[[Any], None]) -> None:
        """Emit a run-time loop over the next axis that runs `loop_body(index)`."""
        builder = self.tracer.builder
        with cgutils.for_range(builder, builder.extract_value(self.array.shape, len(self.indices))) as loop:
            loop_body(loop.index)

    def fill(self, compute_value: Callable[[Any], Any]) -> None:
        """Emit a run-time loop over the next axis that stores `compute_value(index)` at each index."""
        self.for_each_index(lambda index: self.__setitem__(index, compute_value(index)))

    @property
    def _is_vector(self) -> bool:
        return self.has_lanes and self.tracer.lane is None

    def _append_index(self, index: Any) -> ArrayView:
        index_value = cgutils.intp_t(index) if isinstance(index, int) else index
        return ArrayView(self.tracer, self.array_type, self.value, self.has_lanes, (*self.indices, index_value))

    def _compute_pointer(self) -> ir.Value:
        builder = self.tracer.builder
        offset = self.indices[0] if self.indices else cgutils.intp_t(0)
        for axis, index in enumerate(self.indices[1:], start=1):
            offset = builder.add(builder.mul(offset, builder.extract_value(self.array.shape, axis)), index)
        if not self.has_lanes:
            return builder.gep(self.array.data, [offset])
        vector_pointer = builder.gep(builder.bitcast(self.array.data, self.tracer.vector_type.as_pointer()), [offset])
        if self._is_vector:
            return vector_pointer
        return builder.gep(builder.bitcast(vector_pointer, self.array.data.type), [self.tracer.lane])


class _WorkspaceView:
    """A workspace during tracing: getting an attribute emits a load, and setting one emits a store."""

    def __init__(self, arrays: dict[str, ArrayView]) -> None:
        vars(self)["_arrays"] = arrays

    def __getattr__(self, name: str) -> Any:
        return self._arrays[name].read()

    def __setattr__(self, name: str, value: Any) -> None:
        self._arrays[name].write(value)


def lanewise(function: Callable[..., None]) -> Callable[..., None]:
    """Make `function` callable from kernels. Its first named tuple is the workspace, to which it writes its results."""
    return _make_intrinsic(function, is_single_lane=False)


def single_lane(function: Callable[..., None]) -> Callable[..., None]:
    """Like `lanewise`, but `function` accesses one lane, whose index the kernel passes as an extra last argument.

    Use it to copy a curve to or from the workspace: its loops over fields are unrolled, whereas the lengths of a
    kernel's loops are unknown at compile time.
    """
    return _make_intrinsic(function, is_single_lane=True)


def _make_intrinsic(function: Callable[..., None], is_single_lane: bool) -> Callable[..., None]:
    @intrinsic
    def trace_function(typing_context: Any, *argument_types: types.Type) -> Any:
        def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, packed_arguments: Any) -> ir.Value:
            workspace_type = next(item for item in argument_types if isinstance(item, types.BaseNamedTuple))
            tracer = _Tracer(context, builder, workspace_type)
            values = cgutils.unpack_tuple(builder, packed_arguments[0])
            arguments = list(map(tracer.wrap_value, argument_types, values, strict=True))
            tracer.lane = arguments.pop() if is_single_lane else None
            function(*arguments)
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types(argument_types)), generate_code

    return trace_function


@kernel_helper
def load_lanes(source: FloatArray, first_curve: int, lanes: Any) -> None:
    """Copy consecutive curves, starting at `first_curve`, from `source` (row, curve) to `lanes` (row, lane).

    Lanes past the last curve repeat it. A single column is shared by all curves, and is loaded only with curve 0.
    """
    curve_count = source.shape[1]
    lane_count = lanes.shape[1]
    for row in range(len(source) if first_curve < curve_count else 0):
        if first_curve + lane_count <= curve_count:
            _copy_vector(source, row * curve_count + first_curve, lanes, row * lane_count, lanes)
        else:
            for lane in range(lane_count):
                lanes[row, lane] = source[row, min(first_curve + lane, curve_count - 1)]


@kernel_helper
def store_lanes(lanes: Any, first_curve: int, target: FloatArray) -> None:
    """Copy `lanes` (row, lane) to consecutive curves of `target` (row, curve), starting at `first_curve`."""
    curve_count = target.shape[1]
    lane_count = lanes.shape[1]
    for row in range(len(target)):
        if first_curve + lane_count <= curve_count:
            _copy_vector(lanes, row * lane_count, target, row * curve_count + first_curve, lanes)
        else:
            for lane in range(curve_count - first_curve):
                target[row, first_curve + lane] = lanes[row, lane]


def _type_copy_vector(
    typing_context: Any, source: Any, source_offset: Any, target: Any, target_offset: Any, lanes: Any
) -> Any:
    """Copy one element per lane of `lanes` between flat offsets of two C-contiguous arrays, converting the dtype."""
    if source.layout != "C" or target.layout != "C":
        raise TypeError(f"A vector copy needs C-contiguous arrays, got {source} and {target}.")

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        def compute_pointer(array_type: types.Array, array: ir.Value, offset: ir.Value) -> ir.Value:
            vector_type = ir.VectorType(context.get_value_type(array_type.dtype), get_lane_count(lanes.dtype.name))
            data = context.make_array(array_type)(context, builder, array).data
            return builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())

        vector = builder.load(compute_pointer(source, *arguments[:2]), align=1)
        target_pointer = compute_pointer(target, *arguments[2:4])
        cast = builder.fptrunc if source.dtype.bitwidth > target.dtype.bitwidth else builder.fpext
        builder.store(cast(vector, target_pointer.type.pointee), target_pointer, align=1)
        return context.get_dummy_value()

    return types.void(source, types.intp, target, types.intp, lanes), generate_code


_copy_vector: Callable[..., None] = intrinsic(_type_copy_vector)


@dataclass(frozen=True)
class ElementwiseKernel(StaticArgument):
    """Applies a `function` of float64 lanes to arrays in one compiled pass, without temporary arrays."""

    name: str
    function: Callable[..., Any]
    argument_count: int

    def __call__(self, *arguments: Any) -> FloatArray:
        """Broadcast `arguments` against each other, and return `function` of each element."""
        inputs = np.array(np.broadcast_arrays(*arguments), float, order="C")
        result = np.empty(inputs.shape[1:])
        workspace = allocate_workspace(ElementwiseWorkspace, np.float64, arguments=(self.argument_count,), result=(1,))
        _map_elements(self, inputs.reshape(self.argument_count, -1), workspace, result.reshape(1, -1))
        return result


class ElementwiseWorkspace(NamedTuple):
    """The lanes of an `ElementwiseKernel`."""

    arguments: Any
    result: Any


@kernel
def _map_elements(
    operation: ElementwiseKernel, inputs: FloatArray, workspace: ElementwiseWorkspace, result: FloatArray
) -> None:
    for start in range(0, result.shape[1], workspace.result.shape[1]):
        load_lanes(inputs, start, workspace.arguments)
        _apply_operation(operation, workspace)
        store_lanes(workspace.result, start, result)


@lanewise
def _apply_operation(operation: ElementwiseKernel, workspace: Any) -> None:
    workspace.result[0] = operation.function(*workspace.arguments[: operation.argument_count])
