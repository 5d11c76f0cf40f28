"""Building `model.packed.onnx`, which leaves out zeros and stores each weight in only the bits that it needs.

Standard operators expand the weights again, and the runtime computes those once, while it loads the file.

Weights that are packed in the same form are joined into one flat array, which is called a stream. A stream's values are
stored in as many bits as their range needs. Where that saves space, a stream holds only the values that are not zero,
and a mask with one bit for each weight that says whether it is among them.

For example, the int8 weights [0, 3, 0, -2] lie between -4 and 3, and so need three bits each. Without their zeros, they
are the mask 0101 and the values [3, -2].
"""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper
from onnx.numpy_helper import to_array

from paring.targets.onnx.graph_edits import Additions, set_nodes

Array = NDArray[Any]
Weights = dict[str, Array]
"""Some of a file's weights, by their names in its graph."""
_WHOLE_BYTE_TYPES = (TensorProto.FLOAT, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)
# ONNX's four-bit types, each with the NumPy type that holds its values here.
_FOUR_BIT_TYPES: dict[int, Any] = {TensorProto.INT4: np.int8, TensorProto.UINT4: np.uint8}
NODE_BYTES_PER_TENSOR = 128  # the most that a packed tensor's own nodes take, which packing it must therefore save
NODE_BYTES_PER_STREAM = 1000  # the most that the nodes which expand one stream take
# The most values in a stream of several tensors. A larger tensor is a stream of its own, which need not be sliced.
_STREAM_LENGTH = 1 << 16


class _Form(NamedTuple):
    """The form in which a weight is packed."""

    dtype: Any
    bits: int
    sparse: bool
    """The zeros are left out."""
    background: int
    """The stored value that stands for zero, and so is the one left out. It is 0, or 128 for some uint8 weights."""
    lowest: int
    """The value that is stored as all bits clear, such as -4 for signed values of three bits."""


def _differs(array: Array, background: int) -> Array:
    """Return where the values differ from `background`. Floats are compared by their bits, so that -0.0 is kept."""
    return (array.view(np.int32) if array.dtype == np.float32 else array) != background  # type: ignore[no-any-return]


def _smallest_form(array: Array, stored_bytes: int, drops_zeros: bool) -> _Form | None:
    """Return the smallest form of a weight, or None if that is hardly smaller than the `stored_bytes` it takes now.

    `drops_zeros` allows a form that leaves out the zeros.
    """
    bits = 8 * array.itemsize
    lowest = background = 0
    # A uint8 weight's zero point is usually 128 or 0, so the commoner of these two values is taken to mean zero.
    if array.dtype == np.uint8 and (array == 128).sum() > (array == 0).sum():
        background = 128
    if array.dtype != np.float32:
        low = int(array.min())
        high = int(array.max())
        needed = max(high.bit_length(), 1)  # the bits that hold every value from `low` to `high`
        if low < 0:  # in two's complement, n bits and a sign hold -2**n to 2**n - 1
            needed = max(high, -low - 1).bit_length() + 1
        if needed < bits:
            bits = needed
            lowest = -(2 ** (bits - 1)) if low < 0 else 0
    dense_bits = array.size * bits
    sparse_bits = array.size + int(_differs(array, background).sum()) * bits  # the mask, and the kept values
    is_sparse = drops_zeros and sparse_bits < dense_bits
    if stored_bytes - (sparse_bits if is_sparse else dense_bits) / 8 <= NODE_BYTES_PER_TENSOR:
        return None
    return _Form(array.dtype, bits, is_sparse, background if is_sparse else 0, lowest)


def _padded(values: Array) -> Array:
    """Append zeros up to a multiple of eight values."""
    return np.pad(values, (0, -len(values) % 8))


class _Expansion(Additions):
    """Builds the nodes that expand streams.

    The runtime keeps every intermediate tensor until it has loaded the whole file. To save memory, each step therefore
    gives only one byte for each weight where it can. So a byte is split into its fields, which are its groups of
    `width` bits, by looking it up in a table of 256 rows.

    The methods add nodes and constants to the graph, and pass tensors around by their names. `self.known` has the names
    of those that were built already and can be used again.
    """

    def _int32(self, values: Any) -> str:
        return self.constant(values, np.int32)

    def _int64(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def _cast(self, name: str, dtype: Any) -> str:
        return self.node("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _bytes(self, values: Array, width: int) -> str:
        """Pack the values into bytes, at `width` bits each, and return the name of those bytes as indices into a table.

        The indices are shaped so that looking them up in the table for that `width` gives [n, 2, 2, 2], which is eight
        values in each row.
        """
        # The product shifts each of a byte's values to its own bits, with the first value in the lowest ones.
        filled = _padded(values).reshape(-1, 8 // width) @ 2 ** np.arange(0, 8, width)
        # Eight values fill `width` bytes, so each row has that many: [n] for a width of 1, [n, 2] for 2, and so on.
        shaped = filled.reshape(-1, *[2] * (width.bit_length() - 1))
        return self._cast(self.constant(shaped, np.uint8), np.int32)

    def _fields(self, width: int) -> str:
        """Return the table that has, for each of the 256 bytes, its fields of `width` bits.

        Div and Mod build the table, because OpenVINO misreads BitShift.
        """
        if width not in self.known:
            rank = 4 - width.bit_length()  # a byte has 2**rank fields, which lie along `rank` axes of size 2
            every_byte = self.node("Range", self._int32(0), self._int32(256), self._int32(1))
            every_byte = self.node("Reshape", every_byte, self._int64(256, *[1] * rank))
            # A byte's field is (byte // place value) % 2**width.
            place_values = self._int32((2 ** np.arange(0, 8, width)).reshape([2] * rank))
            self.known[width] = self.node("Mod", self.node("Div", every_byte, place_values), self._int32(2**width))
        return self.known[width]

    def _table(self, width: int, dtype: Any, factor: int = 1, offset: int = 0) -> str:
        """Return the table of each byte's fields, times `factor` and plus `offset`, as `dtype`."""
        key = width, dtype, factor, offset
        if key not in self.known:
            table = self._fields(width)
            if factor > 1:
                table = self.node("Mul", table, self._int32(factor))
            if offset:
                table = self.node("Add", table, self._int32(offset))
            self.known[key] = self._cast(table, dtype)
        return self.known[key]

    def _dense(self, values: Array, form: _Form) -> str:
        """Store every value in `form.bits` bits, and return a tensor whose first entries are `values`.

        A narrow value is split into parts of 8, 4, 2 and 1 bits, as 7 bits are into 4 + 2 + 1. One part of all the
        values is stored together, as a plane. The last plane holds the highest bits, and so the sign. Each plane
        expands to [n, 2, 2, 2], and the planes are added up.
        """
        if form.bits == 8 * values.itemsize:  # the values need every bit of their type, so they are stored as they are
            return self.constant(values)
        unsigned = values.astype(np.int32) - form.lowest
        total = ""  # the name of the sum of the planes so far
        shift = 0  # the number of low bits that those planes hold
        for width in (8, 4, 2, 1):
            if not form.bits & width:  # the parts are the binary digits of `form.bits`
                continue
            fields = (unsigned >> shift) % 2**width
            # `lowest` was subtracted from every value above, and the last plane adds it back.
            offset = form.lowest if shift + width == form.bits else 0
            # ONNX has a type for four bits. A plane of the lowest four needs no shifting either, and so no table.
            if width == 4 and not shift:
                nibbles = _padded(fields + offset).reshape(-1, 2, 2, 2)
                narrow = helper.tensor_dtype_to_np_dtype(TensorProto.INT4 if offset else TensorProto.UINT4)
                plane = self._cast(self.constant(nibbles, narrow), form.dtype)
            else:
                table = self._table(width, form.dtype, factor=2**shift, offset=offset)
                plane = self.node("Gather", table, self._bytes(fields, width))
            total = self.node("Add", total, plane) if shift else plane
            shift += width
        return total

    def _sparse(self, values: Array, form: _Form) -> str:
        """Store a bit mask and the values that are not zero, and return a tensor whose first entries are `values`."""
        kept = _differs(values, form.background)
        # The background goes first, so that the n-th kept value has the index n.
        stored = self._dense(np.insert(values[kept], 0, form.background), form)
        flat = self._int64(-1)
        masks = self._bytes(kept, width=1)  # a byte for every eight weights
        byte_rows = self._int64(256, 8)  # the shape of a table with a row of eight bits for each byte

        # A weight's place among the stored values is the number of set bits in the mask, up to and including its own
        # bit. That is the count in all the earlier bytes (`before`), plus the count in its own byte (`within`).
        # The table of one-bit fields is [256, 2, 2, 2], so its sum over the axes 1 to 3 counts each byte's set bits.
        set_bits = self.node("ReduceSum", self._fields(width=1), self._int64(1, 2, 3))
        counts = self.node("Flatten", self.node("Gather", set_bits, masks))
        before = self.node("CumSum", counts, self._int32(0), exclusive=1)
        within = self.node("CumSum", self.node("Reshape", self._fields(width=1), byte_rows), self._int32(1))
        stored = self.node("Reshape", stored, flat)
        places = self.node("Add", before, self.node("Gather", within, masks))
        spread = self.node("Gather", stored, places)

        # Put the background where the mask is clear. Float32 and uint8 use Where for that. The background of the
        # other types is zero, so multiplying by the mask will do.
        uses_where = form.dtype in (np.float32, np.uint8)
        bit_table = self._table(width=1, dtype=np.bool_ if uses_where else form.dtype)
        present = self.node("Gather", self.node("Reshape", bit_table, byte_rows), masks)
        if uses_where:
            return self.node("Where", present, spread, self.constant(form.background, form.dtype))
        return self.node("Mul", spread, present)

    def add_stream(self, weights: Weights, form: _Form, types: dict[str, int]) -> None:
        """Store the weights as one stream, and add the nodes that give each back under its name.

        `types` has the ONNX type that each weight must have again, by the weight's name.
        """
        values = np.concatenate([weight.ravel() for weight in weights.values()])
        whole = self._sparse(values, form) if form.sparse else self._dense(values, form)
        may_be_padded = len(values) % 8 != 0  # expanding a stream pads it to a multiple of eight
        is_sliced = len(weights) > 1 or may_be_padded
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


def _in_streams(weights: Weights) -> Iterator[Weights]:
    """Yield the weights in order, as many at a time as fit one stream."""
    stream: Weights = {}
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
    """Return a copy of the model in which each weight is packed, if that makes the weight smaller."""
    model = deepcopy(model)
    graph = model.graph
    by_form: dict[_Form, Weights] = defaultdict(dict)
    types = {}
    # The walk goes backwards, so that deleting a tensor does not move those that are still to come.
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        # Only a matrix or a conv's kernel is packed, and only if it is not empty.
        if tensor.data_type in (*_WHOLE_BYTE_TYPES, *_FOUR_BIT_TYPES) and len(tensor.dims) > 1 and all(tensor.dims):
            array = to_array(tensor)
            array = array.astype(_FOUR_BIT_TYPES.get(tensor.data_type, array.dtype))
            if form := _smallest_form(array, len(tensor.raw_data), drops_zeros):
                types[tensor.name] = tensor.data_type
                by_form[form][tensor.name] = array
                del graph.initializer[index]
    expansion = _Expansion(graph, prefix="p")
    for form, weights in by_form.items():
        for stream in _in_streams(weights):
            expansion.add_stream(stream, form, types)
    set_nodes(graph, [*expansion.nodes, *graph.node])
    return model
