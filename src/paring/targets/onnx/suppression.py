"""Ending a detector's graph with non-maximum suppression, whose outputs have fixed sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper
from onnx.numpy_helper import from_array

from paring.targets.onnx.graph_edits import rename_values


def add_suppression(graph: GraphProto, settings: Mapping[str, Any], shapes: Sequence[Sequence[int]]) -> None:
    """Replace the outputs `boxes`, as shares, and `scores`, which have these `shapes`, by what NMS leaves of them.

    The best `candidates` are taken: pairs of a box and a class, or with `best_only` boxes with their best class. Among
    those of one class, a box is dropped if it overlaps a better one by over `iou`. The graph then gives the `most` best
    as `boxes` in the pixels of `size`, `scores` and `labels`. Unused places, and any below `least_score`, score 0.
    """
    _, count, classes = shapes[1]
    has_boxes_for_each_class = len(shapes[0]) == 4
    rename_values(graph, {"boxes": "all_boxes", "scores": "all_scores"})

    def constant(value: Any, dtype: Any = np.int64) -> str:
        name = f"nms_{len(graph.initializer)}"
        graph.initializer.append(from_array(np.array(value, dtype), name))
        return name

    def op(kind: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        name = name or f"nms_t{len(graph.node)}"
        graph.node.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def top(values: str, k: int) -> tuple[str, str]:
        """Return the `k` largest values of each sample, and their indices."""
        largest = op("TopK", values, constant([k]))
        indices = f"{largest}_at"
        graph.node[-1].output.append(indices)
        return largest, indices

    def unsqueezed(values: str, axis: int) -> str:
        return op("Unsqueeze", values, constant([axis]))

    def rows(table: str, indices: str) -> str:
        return op("GatherND", table, unsqueezed(indices, 2), batch_dims=1)

    # Take the candidates.
    taken = min(settings["candidates"], count if settings["best_only"] else count * classes)
    most = min(settings["most"], taken)
    boxes = op("Reshape", "all_boxes", constant([0, -1, 4]))
    if settings["best_only"]:
        scores, indices = top(op("ReduceMax", "all_scores", constant([2]), keepdims=0), taken)
        labels = op("GatherElements", op("ArgMax", "all_scores", axis=2, keepdims=0), indices, axis=1)
    else:
        scores, indices = top(op("Reshape", "all_scores", constant([0, -1])), taken)
        labels = op("Mod", indices, constant(classes))
        if not has_boxes_for_each_class:
            indices = op("Div", indices, constant(classes))
    boxes = rows(boxes, indices)

    # Suppress. Each class gets a region of its own, so that one pass serves all.
    apart = op("Add", boxes, unsqueezed(op("Cast", labels, to=TensorProto.FLOAT), 2))
    limits = constant([most]), constant([settings["iou"]], np.float32), constant([-1], np.float32)
    chosen = op("NonMaxSuppression", apart, unsqueezed(scores, 1), *limits)

    # Give the suppressed candidates a score of zero, and keep the best of all.
    places = op("Gather", chosen, constant([0, 2]), axis=1)
    zero = constant(0, np.float32)
    surviving = op("ScatterND", op("Mul", scores, zero), places, op("GatherND", scores, places))
    best, indices = top(surviving, most)
    op("Mul", rows(boxes, indices), constant(list(settings["size"][::-1]) * 2, np.float32), name="boxes")
    op("Where", op("Greater", best, constant(settings["least_score"], np.float32)), best, zero, name="scores")
    op("GatherElements", labels, indices, axis=1, name="labels")

    batch = graph.input[0].type.tensor_type.shape.dim[0]
    shape = [batch.dim_param or batch.dim_value, most]
    del graph.output[:]
    graph.output.extend(
        [
            helper.make_tensor_value_info("boxes", TensorProto.FLOAT, [*shape, 4]),
            helper.make_tensor_value_info("scores", TensorProto.FLOAT, shape),
            helper.make_tensor_value_info("labels", TensorProto.INT64, shape),
        ]
    )
