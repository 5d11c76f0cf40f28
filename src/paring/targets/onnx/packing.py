"""`model.packed.onnx`: zeros left out and narrow weights packed, in standard operators that are folded while loading.

Weights of one kind form a stream. A stream is stored as its values, in as many bits as their range needs. If that is
smaller, it holds only the values that are not zero, and one bit for each weight that says whether it is among them.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from paring.targets.onnx.graph_edits import Additions, set_nodes

Array = NDArray[Any]
_TYPES = (TensorProto.FLOAT, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)
_NARROW: dict[int, Any] = {TensorProto.INT4: np.int8, TensorProto.UINT4: np.uint8}
_LEAST_SAVING = 128  # bytes, which is more than the nodes for one weight take
_STREAM_NODES = 1000  # bytes
_STREAM = 1 << 16  # weights. A larger tensor is a stream of its own, which need not be sliced


class _Kind(NamedTuple):
    dtype: Any
    bits: int
    sparse: bool
    background: int
    """The level that stands for zero."""
    lowest: int


def _kept(array: Array, background: int) -> Array:
    """Floats by their bits, since -0.0 must stay what it is."""
    kept: Array = (array.view(np.int32) if array.dtype == np.float32 else array) != background
    return kept


def _kind_of(array: Array, stored: int, drops_zeros: bool) -> _Kind | None:
    """The smallest form, if it saves anything on the `stored` bytes."""
    bits, lowest, background = 8 * array.itemsize, 0, 0
    if array.dtype != np.float32:
        low, high = int(array.min()), int(array.max())
        background = 128 if array.dtype == np.uint8 and (array == 128).sum() > (array == 0).sum() else 0
        needed = max(high, -low - 1).bit_length() + 1 if low < 0 else max(high.bit_length(), 1)
        bits, lowest = (needed, -(2 ** (needed - 1)) * (low < 0)) if needed < bits else (bits, 0)
    kept = int(_kept(array, background).sum())
    sparse = drops_zeros and array.size + kept * bits < array.size * bits
    size = (array.size + kept * bits if sparse else array.size * bits) / 8
    return _Kind(array.dtype, bits, sparse, background * sparse, lowest) if stored - size > _LEAST_SAVING else None


def _cast(new: Additions, name: str, dtype: Any) -> str:
    return new.node("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _planes(values: Array, width: int) -> Array:
    """Fields of `width` bits, which fill bytes, in a shape that a table lookup of each byte makes [n, 2, 2, 2]."""
    fields = np.pad(values, (0, -len(values) % 8)).reshape(-1, 8 // width)
    filled: Array = (fields @ 2 ** np.arange(0, 8, width)).astype(np.uint8)
    return filled.reshape(-1, *[2] * (width.bit_length() - 1))


class _Expansion:
    """The nodes that expand streams. The runtime keeps every tensor in between until it has loaded the whole file,
    so each step gives a byte for each weight where it can: a byte is taken apart by looking it up in a table.
    """

    def __init__(self, new: Additions) -> None:
        self.new, self.tables = new, dict[tuple[Any, ...], str]()

    def _int(self, values: Any) -> str:
        return self.new.constant(values, np.int32)

    def _table(self, width: int, factor: int = 1, offset: int = 0, dtype: Any = np.int32) -> str:
        """Each byte's fields, times `factor` and plus `offset`. Div and Mod build it: OpenVINO misreads BitShift."""
        if (key := (width, factor, offset, np.dtype(dtype))) not in self.tables:
            new, shape = self.new, [2] * (4 - width.bit_length())
            if key[1:] == (1, 0, np.int32):
                every = new.node("Range", self._int(0), self._int(256), self._int(1))
                every = new.node("Reshape", every, new.constant([256, *[1] * len(shape)], np.int64))
                places = self._int((2 ** np.arange(0, 8, width)).reshape(shape))
                self.tables[key] = new.node("Mod", new.node("Div", every, places), self._int(2**width))
            else:
                table = self._table(width)
                table = new.node("Mul", table, self._int(factor)) if factor > 1 else table
                self.tables[key] = _cast(new, new.node("Add", table, self._int(offset)) if offset else table, dtype)
        return self.tables[key]

    def _narrow(self, values: Array, kind: _Kind) -> str:
        """[n, 2, 2, 2], starting with `values`. Each lies in planes of 8, 4, 2 and 1 bits; the last has its sign."""
        new, total, done, unsigned = self.new, "", 0, values.astype(np.int32) - kind.lowest
        for width in (width for width in (8, 4, 2, 1) if kind.bits & width):
            fields = (unsigned >> done) % 2**width
            offset = kind.lowest if done + width == kind.bits else 0
            if width == 4 and not done:  # which ONNX has a type for
                nibbles = np.pad(fields + offset, (0, -len(fields) % 8)).reshape(-1, 2, 2, 2)
                narrow = helper.tensor_dtype_to_np_dtype(TensorProto.INT4 if offset else TensorProto.UINT4)
                plane = _cast(new, new.constant(nibbles, narrow), kind.dtype)
            else:
                table = self._table(width, 2**done, offset, kind.dtype)
                plane = new.node("Gather", table, _cast(new, new.constant(_planes(fields, width)), np.int32))
            total, done = new.node("Add", total, plane) if done else plane, done + width
        return total

    def stream(self, values: Array, kind: _Kind) -> str:
        """A tensor whose first entries are `values`."""
        new, kept = self.new, _kept(values, kind.background)
        if kind.sparse:
            values = np.concatenate([np.array([kind.background], kind.dtype), values[kept]])
        name = new.constant(values) if kind.bits == 8 * values.itemsize else self._narrow(values, kind)
        if not kind.sparse:
            return name
        flat, masks = new.constant([-1], np.int64), _cast(new, new.constant(_planes(kept, 1)), np.int32)
        rows = new.constant([256, 8], np.int64)
        counts = new.node("Gather", new.node("ReduceSum", self._table(1), new.constant([1, 2, 3], np.int64)), masks)
        before = new.node("CumSum", new.node("Flatten", counts), self._int(0), exclusive=1)
        ranks = new.node("CumSum", new.node("Reshape", self._table(1), rows), self._int(1))
        spread = new.node(
            "Gather", new.node("Reshape", name, flat), new.node("Add", before, new.node("Gather", ranks, masks))
        )
        if kind.dtype in (np.float32, np.uint8):  # the types that have a Where; the others' background is zero
            present = new.node("Gather", new.node("Reshape", self._table(1, dtype=np.bool_), rows), masks)
            return new.node("Where", present, spread, new.constant(kind.background, kind.dtype))
        return new.node(
            "Mul", spread, new.node("Gather", new.node("Reshape", self._table(1, dtype=kind.dtype), rows), masks)
        )


def _in_streams(weights: dict[str, Array]) -> Iterator[dict[str, Array]]:
    stream, size = dict[str, Array](), 0
    for name, weight in weights.items():
        if stream and size + weight.size > _STREAM:
            yield stream
            stream, size = {}, 0
        stream[name], size = weight, size + weight.size
    yield stream


def packed(model: onnx.ModelProto, *, drops_zeros: bool = True) -> onnx.ModelProto:
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph, by_kind = result.graph, defaultdict[_Kind, dict[str, Array]](dict)
    narrow: dict[str, int] = {}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.data_type in (*_TYPES, *_NARROW) and len(tensor.dims) > 1 and all(tensor.dims):
            array = numpy_helper.to_array(tensor)
            array = array.astype(_NARROW.get(tensor.data_type, array.dtype))
            if (kind := _kind_of(array, len(tensor.raw_data), drops_zeros)) is not None:
                narrow |= {tensor.name: tensor.data_type} if tensor.data_type in _NARROW else {}
                by_kind[kind][tensor.name] = array
                del graph.initializer[index]
    expansion = _Expansion(new := Additions(graph, "p"))
    for kind, weights in by_kind.items():
        for stream in _in_streams(weights):
            values = np.concatenate([weight.ravel() for weight in stream.values()])
            whole, start = expansion.stream(values, kind), 0
            if shared := len(stream) > 1 or len(values) % 8:
                whole = new.node("Reshape", whole, new.constant([-1], np.int64))
            for name, weight in stream.items():
                ends = [new.constant([end], np.int64) for end in (start, start + weight.size) if shared]
                start += weight.size
                part, shape = new.node("Slice", whole, *ends) if shared else whole, new.constant(weight.shape, np.int64)
                shaped = new.node("Reshape", part, shape, output=None if name in narrow else name)
                if name in narrow:
                    new.node("Cast", shaped, output=name, to=narrow[name])
    set_nodes(graph, [*new.nodes, *graph.node])
    return result


def packing_overhead(weights: int, widths: int) -> int:
    """The most bytes that the nodes take, for so many weights in so many different widths."""
    return _LEAST_SAVING * weights + _STREAM_NODES * widths


def packed_path(path: Path) -> Path:
    return path.with_suffix(".packed.onnx")
