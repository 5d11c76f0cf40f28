"""Digests by which a run recognises a caller's model again. Any change to the model that matters must alter them."""

import hashlib
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from paring.calibration.scans.tables import weights_hash
from paring.graph.calls import call, copy_of
from paring.graph.inputs import Batch
from paring.graph.trees import finite_or_zero, in_float32, map_floats, tensor_list
from paring.scoring.scorer import Scorer, evaluate
from paring.system.seeding import kept_generators, seed_everything

# Each result is rounded to this many significant digits. In double precision, all machines agree on far more of them.
_DIGITS = 4


def marks_of(output: Any) -> list[float]:
    """Return a few numbers, the "marks", that summarise an output.

    Each tensor gives a weighted sum of its positive values, and one of its negative values. The weights differ from one
    position to the next, so that the same values in another order give other marks.
    """
    marks = []
    for tensor in tensor_list(output):
        values = finite_or_zero(tensor.detach().flatten().double())
        weights = 1.5 + torch.arange(len(values), dtype=torch.float64).sin()  # from 0.5 to 2.5, and never repeating
        marks += [float(values.clamp_min(0) @ weights), float(values.clamp_max(0) @ weights)]
    return marks


def _rounded_results(model: nn.Module, task: Scorer | None, batch: Batch, dtype: torch.dtype) -> list[str]:
    """Run a copy of the model in this dtype. Return its output's marks and the task's loss and scores, rounded."""
    model = copy_of(model).to(dtype)
    inputs, target = map_floats(lambda tensor: tensor.to(dtype, copy=True), batch)
    output = call(model.eval(), inputs)
    marks = marks_of(output)
    if task is not None:
        output, target = in_float32((output, target))
        marks += [float(task.loss(output, target)), *evaluate(task, [output], [target]).values()]
    return [f"{mark:.{_DIGITS}g}" for mark in marks]


def short_digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def tensors_digest(model: nn.Module) -> str:
    """Return a digest of the weights and buffers.

    It notices changes that `results_digest` misses, since the outputs for a few samples need not depend on every one.
    """
    buffers = [hashlib.sha256(buffer.double().numpy().tobytes()).hexdigest() for buffer in model.buffers()]
    return short_digest([weights_hash(model), buffers])


@torch.no_grad()
def results_digest(model: nn.Module, task: Scorer | None, batch: Batch) -> str:
    """Return a digest of the model's outputs for this batch, and of the loss and the score of the caller's task.

    It is computed in float64, or in float32 if that fails. If both fail, the digest is empty. The error is explained
    later, when the run tries the model on one batch before its real work.
    """
    for dtype in (torch.float64, torch.float32):
        # The user's code may fail in any way, as when it works only in float32.
        with suppress(Exception), kept_generators():
            seed_everything("results")  # a fixed seed, so that a model which draws random numbers gives one digest
            return short_digest(_rounded_results(model, task, batch, dtype))
    return ""
