"""Ending a detector's graph with non-maximum suppression, whose outputs have fixed sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper
from onnx.numpy_helper import from_array

from paring.system.files import PlainData
from paring.targets.onnx.graph_edits import rename_values


def add_suppression(graph: GraphProto, settings: PlainData, shapes: Sequence[Sequence[int]]) -> None:
    """Replace the graph's outputs `boxes` and `scores` by the detections that non-maximum suppression leaves.

    `shapes` has the shapes of those two outputs. The old boxes are in shares of the image's width and height. The
    steps follow these keys of `settings`:

    - `candidates`: so many of the best pairs of a box and a class are considered. With `best_only`, each box is paired
      only with its best class.
    - `iou`: a box is dropped if it overlaps a better box of the same class by more than this.
    - `most`: the graph gives so many detections, the best first, as `boxes`, `scores` and `labels`.
    - `size`: the new boxes are in the pixels of an image of this height and width.
    - `least_score`: a detection that does not score above this gets a score of 0, as the unused places do.
    """
    boxes_shape, (_, box_count, classes) = shapes  # the scores are [batch, boxes, classes]
    has_boxes_for_each_class = len(boxes_shape) == 4  # [batch, boxes, classes, 4], and not [batch, boxes, 4]
    rename_values(graph, {"boxes": "all_boxes", "scores": "all_scores"})

    def constant(value: Any, dtype: Any = np.int64) -> str:
        name = f"nms_{len(graph.initializer)}"
        graph.initializer.append(from_array(np.array(value, dtype), name))
        return name

    def op(operator: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        name = name or f"nms_t{len(graph.node)}"
        graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def top(values: str, k: int) -> tuple[str, str]:
        """Return the `k` largest values of each sample, and their indices."""
        largest = op("TopK", values, constant([k]))
        indices = f"{largest}_at"
        graph.node[-1].output.append(indices)  # TopK has a second output, but `op` gives a node only one
        return largest, indices

    def unsqueezed(values: str, axis: int) -> str:
        return op("Unsqueeze", values, constant([axis]))

    def boxes_at(boxes: str, indices: str) -> str:
        """Pick each sample's `indices` out of `boxes`, which is [batch, boxes, 4]."""
        return op("GatherND", boxes, unsqueezed(indices, 2), batch_dims=1)

    # Take the candidates. In a Reshape, the size 0 keeps the batch axis as it is.
    candidates = min(settings["candidates"], box_count if settings["best_only"] else box_count * classes)
    most = min(settings["most"], candidates)
    boxes = op("Reshape", "all_boxes", constant([0, -1, 4]))
    if settings["best_only"]:
        # A box's score is that of its best class, and its label is that class.
        scores, indices = top(op("ReduceMax", "all_scores", constant([2]), keepdims=0), candidates)
        labels = op("GatherElements", op("ArgMax", "all_scores", axis=2, keepdims=0), indices, axis=1)
    else:
        # The scores are flattened, so an index is box x classes + class.
        scores, indices = top(op("Reshape", "all_scores", constant([0, -1])), candidates)
        labels = op("Mod", indices, constant(classes))
        if not has_boxes_for_each_class:
            indices = op("Div", indices, constant(classes))
    boxes = boxes_at(boxes, indices)

    # Suppress. A box lies between 0 and 1, so shifting it by its class's number keeps it from overlapping the boxes of
    # other classes. One pass then serves all the classes.
    shifted_boxes = op("Add", boxes, unsqueezed(op("Cast", labels, to=TensorProto.FLOAT), 2))
    # These are the most boxes to keep, the largest overlap, and a least score that excludes no candidate.
    limits = constant([most]), constant([settings["iou"]], np.float32), constant([-1], np.float32)
    chosen = op("NonMaxSuppression", shifted_boxes, unsqueezed(scores, 1), *limits)

    # Give the suppressed candidates a score of zero, and keep the best of all.
    # A row of `chosen` is (sample, class, candidate), of which the first and the last give its place in `scores`.
    places = op("Gather", chosen, constant([0, 2]), axis=1)
    zero = constant(0, np.float32)
    surviving = op("ScatterND", op("Mul", scores, zero), places, op("GatherND", scores, places))
    best, best_indices = top(surviving, most)
    height, width = settings["size"]
    op("Mul", boxes_at(boxes, best_indices), constant([width, height, width, height], np.float32), name="boxes")
    op("Where", op("Greater", best, constant(settings["least_score"], np.float32)), best, zero, name="scores")
    op("GatherElements", labels, best_indices, axis=1, name="labels")

    batch = graph.input[0].type.tensor_type.shape.dim[0]
    shape = [batch.dim_param or batch.dim_value, most]  # a dynamic batch has a name, and a fixed one has a size
    del graph.output[:]
    graph.output.extend(
        [
            helper.make_tensor_value_info("boxes", TensorProto.FLOAT, [*shape, 4]),
            helper.make_tensor_value_info("scores", TensorProto.FLOAT, shape),
            helper.make_tensor_value_info("labels", TensorProto.INT64, shape),
        ]
    )
