"""Comparing a run whose training step is compiled with the same run in eager mode."""

import pytest
from running import checkpoint_of, until_export

MOVING_MASKS = "prune=gradual prune.sparsity=0.6 prune.mini_batch_pruning_frequency=2"


def assert_compiled_follows_eager(folder, words, tolerance):
    """Each step's loss, rate and sparsity agree, and so do the weights and their momentum. Frozen norms stay frozen."""
    runs = []
    for compiled in (False, True):
        own = ["trainer.max_epochs=2", "trainer.log_every_n_steps=1", f"compile={compiled}"]
        until_export(*words, *own, f"hydra.run.dir={folder / str(compiled)}")
        runs.append(checkpoint_of(folder / str(compiled)))
    histories = [[row for row in run["callbacks"]["Monitor"]["history"] if "train/loss" in row] for run in runs]
    assert len(histories[0]) == 14
    for eager, compiled in zip(*histories, strict=True):
        assert compiled["train/loss"] == pytest.approx(eager["train/loss"], rel=tolerance, abs=tolerance / 10)
        assert compiled["train/lr"] == eager["train/lr"] and compiled["train/sparsity"] == eager["train/sparsity"]
    # So short a training hardly moves the weights. Their momentum shows whether each of them got its gradient.
    momenta = [run["optimizer_states"][0]["state"] for run in runs]
    assert momenta[0].keys() == momenta[1].keys()
    for index, state in momenta[0].items():
        eager, compiled = state["momentum_buffer"].norm(), momenta[1][index]["momentum_buffer"].norm()
        assert eager / 2 <= compiled <= 2 * eager, index
    for name, eager in runs[0]["state_dict"].items():
        compiled = runs[1]["state_dict"][name]
        if name.endswith(("num_batches_tracked", "frozen_flag")):
            assert compiled.equal(eager), name
        else:
            assert (compiled.float() - eager.float()).norm() <= tolerance * eager.float().norm() + 1e-6, name
