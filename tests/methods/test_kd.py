"""`distill=kd`."""

import copy

import pytest
import torch
from fitting import Module, fit

import paring

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def distilled(run):
    alpha = run.setting("distill")["alpha"]
    losses = zip(run.logged("train/loss"), run.logged("train/task_loss"), strict=True)
    return all(loss != own and loss > 1.0001 * (1 - alpha) * own for loss, own in losses)


EFFECTS = {"distill=kd": distilled}


def test_distillation_follows_hintons_formula_and_the_dense_teacher_stays_dense():
    distillation = paring.Distillation(alpha=0.25, temperature=3)
    module = Module(distillation)
    dense = copy.deepcopy(module.net).eval()
    fit(paring.ASP(), distillation, module=module, max_epochs=1)
    x, logits = torch.randn(5, 3, 8, 8), torch.randn(5, 3)
    soft = (dense(x) / 3).softmax(1)
    expected = 0.75 * 2 + 0.25 * 9 * (soft * (soft.log() - (logits / 3).log_softmax(1))).sum() / 5
    torch.testing.assert_close(distillation.loss(torch.tensor(2.0), logits, x), expected)


def test_an_option_can_be_changed_as_an_attribute():
    distillation = paring.Distillation()
    fit(paring.ASP(), distillation, module=Module(distillation), max_epochs=1)
    distillation.alpha = 0
    assert distillation.loss(torch.tensor(2.0), torch.randn(5, 3), torch.randn(5, 3, 8, 8)) == 2
