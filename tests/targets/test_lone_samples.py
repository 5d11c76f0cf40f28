"""A runtime that computes a batch of one otherwise than a larger batch."""

import types

import torch
from torch import nn

from paring.graph.axes import BATCH, Axes
from paring.graph.trees import Call
from paring.targets.gate import Gate


def test_a_file_that_is_wrong_only_for_a_lone_sample_is_mended():
    model, x = nn.Linear(4, 4), torch.randn(8, 4)
    gate = object.__new__(Gate)
    vars(gate).update(model=model, axes=Axes(Call(x), [{0: BATCH}]), explained=0.3)

    def draft_of(gain_when_alone, mended=None):
        def predict(batch):
            return {"output": model(batch).detach() * (gain_when_alone if len(batch) == 1 else 1)}

        file = types.SimpleNamespace(predict=predict)
        return types.SimpleNamespace(file=file, mended=lambda agrees: mended if agrees(mended.file) else None)

    right = draft_of(1)
    for draft in (right, draft_of(1.2, mended=right)):
        gate.candidate = draft
        gate._mend_for_one_sample(x)
        assert gate.candidate is right
