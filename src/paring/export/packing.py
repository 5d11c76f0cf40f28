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

from paring.export.graph_edits import Additions, set_nodes

Array = NDArray[Any]
_TYPES = (TensorProto.FLOAT, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)
_NARROW: dict[int, Any] = {TensorProto.INT4: np.int8, TensorProto.UINT4: np.uint8}
_LEAST_SAVING = 128  # bytes, which is more than the nodes for one weight take
_STREAM_NODES = 700  # bytes
_STREAM = 1 << 21  # weights, whose expansion takes tens of bytes each while loading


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


def _bit_fields(new: Additions, values: Array, bits: int) -> str:
    """An int32 vector that starts with `values`. Each lies in planes of 8, 4, 2 and 1 bits, which fill bytes.

    Div and Mod take them apart, since OpenVINO gives wrong results for BitShift.
    """
    total, done = "", 0
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        fields = np.pad((values >> done) % 2**width, (0, -len(values) % 8)).reshape(-1, 8 // width)
        places = 2 ** np.arange(0, 8, width)
        plane = _cast(new, new.constant(fields @ places[:, None], np.uint8), np.int32)
        plane = new.node(
            "Mod", new.node("Div", plane, new.constant(places, np.int32)), new.constant(2**width, np.int32)
        )
        plane = new.node("Reshape", plane, new.constant([-1], np.int64))
        total = new.node("Add", total, new.node("Mul", plane, new.constant(2**done, np.int32))) if done else plane
        done += width
    return total


def _stream(new: Additions, values: Array, kind: _Kind) -> str:
    kept = _kept(values, kind.background)
    if kind.sparse:
        values = np.concatenate([np.array([kind.background], kind.dtype), values[kept]])
    if kind.bits == 8 * values.itemsize:
        name = new.constant(values)
    else:
        name = _bit_fields(new, values.astype(np.int32) - kind.lowest, kind.bits)
        name = _cast(new, new.node("Add", name, new.constant(kind.lowest, np.int32)), kind.dtype)
    if not kind.sparse:
        return name
    mask = _bit_fields(new, kept.astype(np.int32), 1)
    return new.node("Gather", name, new.node("Mul", new.node("CumSum", mask, new.constant(0, np.int32)), mask))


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
    new = Additions(graph, "p")
    for kind, weights in by_kind.items():
        for stream in _in_streams(weights):
            whole, start = _stream(new, np.concatenate([weight.ravel() for weight in stream.values()]), kind), 0
            for name, weight in stream.items():
                ends = [new.constant([end], np.int64) for end in (start, start + weight.size)]
                start += weight.size
                part, shape = new.node("Slice", whole, *ends), new.constant(weight.shape, np.int64)
                shaped = new.node("Reshape", part, shape, output=None if name in narrow else name)
                if name in narrow:
                    new.node("Cast", shaped, output=name, to=narrow[name])
    if new.nodes:
        new.nodes[0].name = "n0"  # by which Paring knows its own files
        for node in graph.node:
            node.ClearField("name")
    set_nodes(graph, [*new.nodes, *graph.node])
    return result


def packing_overhead(weights: int, widths: int) -> int:
    """The most bytes that the nodes take, for so many weights in so many different widths."""
    return _LEAST_SAVING * weights + _STREAM_NODES * widths


def packed_path(path: Path) -> Path:
    return path.with_suffix(".packed.onnx")
