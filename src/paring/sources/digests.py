"""Knowing a caller's model again by what it computes, which any change that matters must alter."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from paring.calibration.scans.tables import weights_hash
from paring.data.batches import Batch
from paring.graph.calls import call, copy_of
from paring.graph.trees import in_float32, map_tensors, tensor_list
from paring.scoring.scorer import Scorer, evaluate
from paring.system.seeding import kept_generators, seed_everything

_DIGITS = 4  # far fewer than double precision keeps alike on every machine


def marks_of(output: Any) -> list[float]:
    """Return two sums of each tensor, with weights that differ from one value to the next."""
    marks = []
    for tensor in tensor_list(output):
        values = tensor.detach().flatten().double().nan_to_num(0, 0, 0)
        weights = 1.5 + torch.arange(len(values), dtype=torch.float64).sin()
        marks += [float(values.clamp_min(0) @ weights), float(values.clamp_max(0) @ weights)]
    return marks


def _computed(model: nn.Module, task: Scorer | None, batch: Batch, dtype: torch.dtype) -> list[Any]:
    """Return the rounded marks of a copy's outputs in this dtype, and the task's loss and scores."""

    def converted(_: object, tensor: Tensor) -> Tensor:
        return tensor.to(dtype, copy=True) if tensor.is_floating_point() else tensor

    model = copy_of(model).to(dtype)
    inputs, target = map_tensors(converted, batch)
    output = call(model.eval(), inputs)
    marks = marks_of(output)
    if task is not None:
        output, target = in_float32((output, target))
        marks += [float(task.loss(output, target)), *evaluate(task, [output], [target]).values()]
    return [f"{mark:.{_DIGITS}g}" for mark in marks]


def short_digest(marks: object) -> str:
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:16]


def tensors_digest(model: nn.Module) -> str:
    """Return a digest of the weights and buffers, since a few samples need not reach them all."""
    buffers = [hashlib.sha256(buffer.double().numpy().tobytes()).hexdigest() for buffer in model.buffers()]
    return short_digest([weights_hash(model), buffers])


@torch.no_grad()
def results_digest(model: nn.Module, task: Scorer | None, batch: Batch) -> str:
    """Return a digest of the model's outputs for this batch, and of the loss and the score of the caller's task.

    It is empty for a model or a task that fails on the batch, whose error the rehearsal explains.
    """
    for dtype in (torch.float64, torch.float32):
        try:
            with kept_generators():
                seed_everything("results")
                return short_digest(_computed(model, task, batch, dtype))
        except Exception:  # the user's code, which may name float32 itself
            continue
    return ""
