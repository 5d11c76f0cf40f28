"""The training step: compiled, and with a fused optimizer."""

import pytest
import torch
from compiling import MOVING_MASKS, assert_compiled_follows_eager
from running import assert_resumes, until_export
from torch import nn
from torch._dynamo.utils import counters

from paring.run.training.module import TrainingModule
from paring.run.training.optimization import Optimization


@pytest.fixture
def traced_only(monkeypatch):
    """Traces and guards the step as the compiler does, and generates no C++, which takes most of the time."""
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda step, options: compile(step, backend="aot_eager"))
    counters.clear()


def test_a_compiled_run_follows_the_schedules_of_the_eager_one(tmp_path, tiny, traced_only):
    assert_compiled_follows_eager(tmp_path, [*tiny, *MOVING_MASKS.split(), "quant=qat"], tolerance=0.01)
    assert counters["stats"]["unique_graphs"] == 2  # the whole step, before and after the norms freeze


@pytest.mark.long
@pytest.mark.parametrize(
    ("methods", "graphs"),
    [
        ("prune=srste quant=lsq ema=ema", 2),
        ("prune=rigl prune.mini_batch_pruning_frequency=3", 2),
        ("prune=imp prune.rounds=2 prune.rewind=none", 1),
        ("prune=asp quant=qat fold=exact distill=kd", 2),
        ("prune=asp distill=kd distill.teacher=ema", 1),
        ("prune=magnitude distill=kd distill.features=10", 0),
    ],
)
def test_every_kind_of_method_acts_on_a_compiled_step(tmp_path, tiny, traced_only, methods, graphs):
    assert_compiled_follows_eager(tmp_path, [*tiny, *methods.split()], tolerance=0.01)
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.long
def test_generated_code_follows_the_eager_run_and_resumes_exactly(tmp_path, tiny, capsys):
    words = [*tiny, "prune=asp", "quant=qat"]
    assert_compiled_follows_eager(tmp_path, words, tolerance=0.05)
    words += ["trainer.max_epochs=2", "compile=true"]
    until_export(*words, f"hydra.run.dir={tmp_path / 'whole'}")
    assert_resumes(tmp_path, words, 9, capsys)


@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_a_fused_optimizer_takes_the_plain_ones_steps(kind):
    """One layer has no gradient at first, and the other's is replaced by one with other strides."""
    results = []
    for fused in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 3)).to(memory_format=torch.channels_last)
        module = TrainingModule(model, Optimization(kind, weight_decay=0.1))
        optimizer = module.optimization.optimizer_for(model.parameters(), fused=fused)
        for step in range(3):
            for parameter in model[: step + 1].parameters():
                parameter.grad = torch.randn(parameter.shape)
            module.on_before_optimizer_step(optimizer)
            optimizer.step()
        assert bool(optimizer.defaults["fused"]) == fused
        results.append(model.state_dict())
    torch.testing.assert_close(*results)
