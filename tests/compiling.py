"""Comparing a run whose training step is compiled with the same run in eager mode."""

import json
from collections import Counter
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from running import checkpoint_of, read_json, until_export

MOVING_MASKS = "prune=gradual prune.sparsity=0.6 prune.mini_batch_pruning_frequency=2"


class GradientNorms(Callback):
    """Writes the norm of each weight's gradient, summed over the steps."""

    def __init__(self, path):
        self.path, self.norms = Path(path), Counter()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.norms.update({name: float(p.grad.norm()) for name, p in module.named_parameters() if p.grad is not None})

    def on_train_end(self, trainer, module):
        self.path.write_text(json.dumps(self.norms))


def assert_compiled_follows_eager(folder, words, tolerance):
    """Each step's loss, rate and sparsity agree, and so do the weights and gradients. Frozen norms stay frozen."""
    runs = []
    for compiled in (False, True):
        own = ["trainer.max_epochs=2", "trainer.log_every_n_steps=1", f"compile={compiled}"]
        own.append(f"+callbacks.norms={{_target_:compiling.GradientNorms,path:{folder / f'{compiled}.json'}}}")
        until_export(*words, *own, f"hydra.run.dir={folder / str(compiled)}")
        runs.append(checkpoint_of(folder / str(compiled)))
    histories = [[row for row in run["callbacks"]["Monitor"]["history"] if "train/loss" in row] for run in runs]
    assert len(histories[0]) == 14
    for eager, compiled in zip(*histories, strict=True):
        assert compiled["train/loss"] == pytest.approx(eager["train/loss"], rel=tolerance, abs=tolerance / 10)
        assert compiled["train/lr"] == eager["train/lr"] and compiled["train/sparsity"] == eager["train/sparsity"]
    # So short a training hardly moves the weights, which would agree even if the compiled step gave them no gradient.
    eager_norms, compiled_norms = (read_json(folder / f"{compiled}.json") for compiled in (False, True))
    assert eager_norms.keys() == compiled_norms.keys()
    for name, norm in eager_norms.items():
        assert norm / 2 - 1e-3 <= compiled_norms[name] <= 2 * norm + 1e-3, name
    for name, eager in runs[0]["state_dict"].items():
        compiled = runs[1]["state_dict"][name]
        if name.endswith(("num_batches_tracked", "frozen_flag")):
            assert compiled.equal(eager), name
        else:
            assert (compiled.float() - eager.float()).norm() <= tolerance * eager.float().norm() + 1e-6, name
