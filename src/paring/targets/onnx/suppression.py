"""Ending a detector's graph with non-maximum suppression, whose outputs have fixed sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def add_suppression(graph: onnx.GraphProto, settings: Mapping[str, Any], shapes: Sequence[Sequence[int]]) -> None:
    """Replace the outputs `boxes`, as shares, and `scores`, which have these `shapes`, by what NMS leaves of them.

    The best `candidates` are taken: pairs of a box and a class, or with `best_only` boxes with their best class. Among
    those of one class, a box is dropped if it overlaps a better one by over `iou`. The graph then gives the `most` best
    as `boxes` in the pixels of `size`, `scores` and `labels`. Unused places, and any below `least_score`, score 0.
    """
    (_, count, classes), own_boxes = shapes[1], len(shapes[0]) == 4
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [f"all_{name}" if name in ("boxes", "scores") else name for name in side]

    def constant(value: Any, dtype: Any = np.int64) -> str:
        graph.initializer.append(numpy_helper.from_array(np.array(value, dtype), f"nms_{len(graph.initializer)}"))
        return graph.initializer[-1].name

    def op(kind: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        """Return the name of the new node's first output. That of TopK's indices ends in `_at`."""
        name = name or f"nms_t{len(graph.node)}"
        graph.node.append(
            helper.make_node(kind, inputs, [name, f"{name}_at"] if kind == "TopK" else [name], **attributes)
        )
        return name

    def rows(table: str, at: str) -> str:
        return op("GatherND", table, op("Unsqueeze", at, constant([2])), batch_dims=1)

    taken = min(settings["candidates"], count if settings["best_only"] else count * classes)
    most, boxes = min(settings["most"], taken), op("Reshape", "all_boxes", constant([0, -1, 4]))
    if settings["best_only"]:
        scores = op("TopK", op("ReduceMax", "all_scores", constant([2]), keepdims=0), constant([taken]))
        at, labels = (
            f"{scores}_at",
            op("GatherElements", op("ArgMax", "all_scores", axis=2, keepdims=0), f"{scores}_at", axis=1),
        )
    else:
        scores = op("TopK", op("Reshape", "all_scores", constant([0, -1])), constant([taken]))
        labels = op("Mod", f"{scores}_at", constant(classes))
        at = f"{scores}_at" if own_boxes else op("Div", f"{scores}_at", constant(classes))
    boxes = rows(boxes, at)
    # Each class gets a region of its own, so that one pass serves all.
    apart = op("Add", boxes, op("Unsqueeze", op("Cast", labels, to=TensorProto.FLOAT), constant([2])))
    limits = constant([most]), constant([settings["iou"]], np.float32), constant([-1], np.float32)
    chosen = op("NonMaxSuppression", apart, op("Unsqueeze", scores, constant([1])), *limits)
    places, zero = op("Gather", chosen, constant([0, 2]), axis=1), constant(0, np.float32)
    best = op(
        "TopK", op("ScatterND", op("Mul", scores, zero), places, op("GatherND", scores, places)), constant([most])
    )
    op("Mul", rows(boxes, f"{best}_at"), constant(list(settings["size"][::-1]) * 2, np.float32), name="boxes")
    op("Where", op("Greater", best, constant(settings["least_score"], np.float32)), best, zero, name="scores")
    op("GatherElements", labels, f"{best}_at", axis=1, name="labels")
    batch = graph.input[0].type.tensor_type.shape.dim[0]
    del graph.output[:]
    for name, kind, rest in (
        ("boxes", TensorProto.FLOAT, [4]),
        ("scores", TensorProto.FLOAT, []),
        ("labels", TensorProto.INT64, []),
    ):
        graph.output.append(
            helper.make_tensor_value_info(name, kind, [batch.dim_param or batch.dim_value, most, *rest])
        )
