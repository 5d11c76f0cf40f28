"""`model.packed.onnx`: zeros left out and narrow weights packed, in standard operators that are folded while loading.

Weights of one kind form a stream. A stream is stored as its values, in as many bits as their range needs. If that is
smaller, it holds only the values that are not zero, and one bit for each weight that says whether it is among them.
"""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, helper
from onnx.numpy_helper import to_array

from paring.targets.onnx.graph_edits import Additions, set_nodes

Array = NDArray[Any]
_WHOLE_BYTE_TYPES = (TensorProto.FLOAT, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)
_FOUR_BIT_TYPES: dict[int, Any] = {TensorProto.INT4: np.int8, TensorProto.UINT4: np.uint8}  # and what holds each
_LEAST_SAVING = 128  # bytes, which is more than the nodes for one weight take
_BYTES_PER_STREAM = 1000  # that the nodes which expand one stream take at most
_STREAM_LENGTH = 1 << 16  # weights. A larger tensor is a stream of its own, which need not be sliced


class _Kind(NamedTuple):
    """The form in which a weight is packed."""

    dtype: Any
    bits: int
    sparse: bool
    """The zeros are left out."""
    background: int
    """The level that stands for zero."""
    lowest: int
    """The level that is stored as all bits clear."""


def _differs(array: Array, background: int) -> Array:
    """Return where the values differ from `background`. Floats go by their bits, since -0.0 must stay what it is."""
    kept: Array = (array.view(np.int32) if array.dtype == np.float32 else array) != background
    return kept


def _kind_of(array: Array, stored_bytes: int, drops_zeros: bool) -> _Kind | None:
    """Return the smallest form of a weight, or None if it saves too little on `stored_bytes`."""
    bits = 8 * array.itemsize
    lowest = background = 0
    if array.dtype == np.uint8 and (array == 128).sum() > (array == 0).sum():
        background = 128
    if array.dtype != np.float32:
        low = int(array.min())
        high = int(array.max())
        needed = max(high, -low - 1).bit_length() + 1 if low < 0 else max(high.bit_length(), 1)
        if needed < bits:
            bits = needed
            lowest = -(2 ** (bits - 1)) if low < 0 else 0
    dense_bits = array.size * bits
    sparse_bits = array.size + int(_differs(array, background).sum()) * bits
    sparse = drops_zeros and sparse_bits < dense_bits
    if stored_bytes - (sparse_bits if sparse else dense_bits) / 8 <= _LEAST_SAVING:
        return None
    return _Kind(array.dtype, bits, sparse, background if sparse else 0, lowest)


def _padded(values: Array) -> Array:
    """Append zeros up to a multiple of eight values."""
    return np.pad(values, (0, -len(values) % 8))


class _Expansion(Additions):
    """The nodes that expand streams.

    The runtime keeps every tensor in between until it has loaded the whole file, so each step gives a byte for each
    weight where it can: a byte is taken apart by looking it up in a table.
    """

    def __init__(self, graph: GraphProto) -> None:
        super().__init__(graph, "p")
        self.tables: dict[object, str] = {}

    def _int32(self, values: Any) -> str:
        return self.constant(values, np.int32)

    def _int64(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def _cast(self, name: str, dtype: Any) -> str:
        return self.node("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _bytes(self, values: Array, width: int) -> str:
        """Store the values as bytes full of fields of `width` bits, and return those bytes as indices into a table.

        They have a shape that the lookup makes [n, 2, 2, 2].
        """
        filled = _padded(values).reshape(-1, 8 // width) @ 2 ** np.arange(0, 8, width)
        shaped = filled.reshape(-1, *[2] * (width.bit_length() - 1))
        return self._cast(self.constant(shaped, np.uint8), np.int32)

    def _fields(self, width: int) -> str:
        """Return the table of each byte's fields of `width` bits. Div and Mod build it: OpenVINO misreads BitShift."""
        if width not in self.tables:
            rank = 4 - width.bit_length()
            every_byte = self.node("Range", self._int32(0), self._int32(256), self._int32(1))
            every_byte = self.node("Reshape", every_byte, self._int64(256, *[1] * rank))
            places = self._int32((2 ** np.arange(0, 8, width)).reshape([2] * rank))
            self.tables[width] = self.node("Mod", self.node("Div", every_byte, places), self._int32(2**width))
        return self.tables[width]

    def _table(self, width: int, dtype: Any, factor: int = 1, offset: int = 0) -> str:
        """Return the table of each byte's fields, times `factor` and plus `offset`, as `dtype`."""
        key = width, dtype, factor, offset
        if key not in self.tables:
            table = self._fields(width)
            if factor > 1:
                table = self.node("Mul", table, self._int32(factor))
            if offset:
                table = self.node("Add", table, self._int32(offset))
            self.tables[key] = self._cast(table, dtype)
        return self.tables[key]

    def _dense(self, values: Array, kind: _Kind) -> str:
        """Store every value in `kind.bits` bits, and return a tensor whose first entries are `values`.

        Narrow values lie in planes of 8, 4, 2 and 1 bits, of which the last has the sign. They expand to [n, 2, 2, 2].
        """
        if kind.bits == 8 * values.itemsize:
            return self.constant(values)
        unsigned = values.astype(np.int32) - kind.lowest
        total = ""
        shift = 0
        for width in (8, 4, 2, 1):
            if not kind.bits & width:
                continue
            fields = (unsigned >> shift) % 2**width
            offset = kind.lowest if shift + width == kind.bits else 0
            if width == 4 and not shift:  # which ONNX has a type for
                nibbles = _padded(fields + offset).reshape(-1, 2, 2, 2)
                narrow = helper.tensor_dtype_to_np_dtype(TensorProto.INT4 if offset else TensorProto.UINT4)
                plane = self._cast(self.constant(nibbles, narrow), kind.dtype)
            else:
                table = self._table(width, kind.dtype, 2**shift, offset)
                plane = self.node("Gather", table, self._bytes(fields, width))
            total = self.node("Add", total, plane) if shift else plane
            shift += width
        return total

    def _sparse(self, values: Array, kind: _Kind) -> str:
        """Store a bit mask and the values that are not zero, and return a tensor whose first entries are `values`."""
        kept = _differs(values, kind.background)
        stored = self._dense(np.insert(values[kept], 0, kind.background), kind)
        flat = self._int64(-1)
        masks = self._bytes(kept, 1)
        byte_rows = self._int64(256, 8)

        # A weight's place among the stored values is the number of set bits in the bytes before its own, plus that
        # within its own byte up to its own bit.
        set_bits = self.node("ReduceSum", self._fields(1), self._int64(1, 2, 3))
        counts = self.node("Flatten", self.node("Gather", set_bits, masks))
        before = self.node("CumSum", counts, self._int32(0), exclusive=1)
        within = self.node("CumSum", self.node("Reshape", self._fields(1), byte_rows), self._int32(1))
        stored = self.node("Reshape", stored, flat)
        places = self.node("Add", before, self.node("Gather", within, masks))
        spread = self.node("Gather", stored, places)

        has_where = kind.dtype in (np.float32, np.uint8)  # the other types' background is zero, so a product will do
        bits = self._table(1, np.bool_ if has_where else kind.dtype)
        present = self.node("Gather", self.node("Reshape", bits, byte_rows), masks)
        if has_where:
            return self.node("Where", present, spread, self.constant(kind.background, kind.dtype))
        return self.node("Mul", spread, present)

    def add_stream(self, weights: dict[str, Array], kind: _Kind, types: dict[str, int]) -> None:
        """Store the weights as one stream, and add the nodes that give each back under its name and of its type."""
        values = np.concatenate([weight.ravel() for weight in weights.values()])
        whole = self._sparse(values, kind) if kind.sparse else self._dense(values, kind)
        is_sliced = len(weights) > 1 or len(values) % 8
        if is_sliced:
            whole = self.node("Reshape", whole, self._int64(-1))
        start = 0
        for name, weight in weights.items():
            end = start + weight.size
            part = self.node("Slice", whole, self._int64(start), self._int64(end)) if is_sliced else whole
            shape = self._int64(*weight.shape)
            if types[name] in _FOUR_BIT_TYPES:
                self.node("Cast", self.node("Reshape", part, shape), output=name, to=types[name])
            else:
                self.node("Reshape", part, shape, output=name)
            start = end


def _in_streams(weights: dict[str, Array]) -> Iterator[dict[str, Array]]:
    """Yield the weights in order, as many at a time as fit one stream."""
    stream: dict[str, Array] = {}
    size = 0
    for name, weight in weights.items():
        if stream and size + weight.size > _STREAM_LENGTH:
            yield stream
            stream = {}
            size = 0
        stream[name] = weight
        size += weight.size
    yield stream


def packed(model: ModelProto, *, drops_zeros: bool = True) -> ModelProto:
    """Return a copy of the model in which each weight that gains by it is packed."""
    model = deepcopy(model)
    graph = model.graph
    by_kind = defaultdict[_Kind, dict[str, Array]](dict)
    types = {}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.data_type in (*_WHOLE_BYTE_TYPES, *_FOUR_BIT_TYPES) and len(tensor.dims) > 1 and all(tensor.dims):
            array = to_array(tensor)
            array = array.astype(_FOUR_BIT_TYPES.get(tensor.data_type, array.dtype))
            if kind := _kind_of(array, len(tensor.raw_data), drops_zeros):
                types[tensor.name] = tensor.data_type
                by_kind[kind][tensor.name] = array
                del graph.initializer[index]
    expansion = _Expansion(graph)
    for kind, weights in by_kind.items():
        for stream in _in_streams(weights):
            expansion.add_stream(stream, kind, types)
    set_nodes(graph, [*expansion.nodes, *graph.node])
    return model


def packing_overhead(weights: int, widths: int) -> int:
    """Return the most bytes that the nodes take, for so many weights in so many different widths."""
    return _LEAST_SAVING * weights + _BYTES_PER_STREAM * widths
