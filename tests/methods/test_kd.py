"""`distill=kd`."""

import copy

import pytest
import torch
from fitting import LOADER, Module, fit
from running import assert_resumes, checkpoint_of, until_export

import paring
from paring.layers.recipe import recipe_of
from paring.methods.kd.features import feature_loss, matching_channels, output_and_last_map
from paring.methods.kd.teachers import IntegerTeacher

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


def test_the_last_maps_channels_are_matched_through_a_cut_and_a_reordering_and_pull_the_model_closer():
    errors, x = [], torch.cat([batch[0] for batch in LOADER])
    for weight in (1e-9, 3):
        module = Module(distillation := paring.Distillation(features=weight))
        dense = copy.deepcopy(module.net).eval()
        cut = paring.ChannelPruning(sparsity=0.25, score="obs", refit=True)
        fit(cut, distillation, module=module, max_epochs=4)
        gone = recipe_of(module.net)["channels"][0]["block.conv2"]["out"]
        kept = torch.tensor([channel for channel in range(32) if channel not in gone])
        assert len(distillation.pairs[0]) > 18 and kept[distillation.pairs[0]].equal(distillation.pairs[1])
        ours, theirs = (output_and_last_map(model, x)[1] for model in (module.net.train(), dense))
        errors.append(feature_loss(ours, theirs, distillation.pairs))
    assert errors[1] < 0.8 * errors[0]
    order = torch.randperm(32)
    own, found = matching_channels(theirs[..., order], theirs)
    assert order[own].equal(found)


def test_a_model_that_pools_no_map_is_refused_for_features():
    module = Module(distillation := paring.Distillation(features=1))
    module.net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))
    with pytest.raises(paring.ParingError, match="end by pooling"):
        fit(paring.ASP(), distillation, module=module)


@pytest.mark.long
def test_an_int8_teacher_teaches_nearly_the_same_and_resumes_exactly(tmp_path, tiny, capsys, monkeypatch):
    lessons, teach = [], IntegerTeacher.__call__
    monkeypatch.setattr(IntegerTeacher, "__call__", lambda *given: lessons.append(teach(*given)) or lessons[-1])
    words = [*tiny, "shrink=channels", "quant=qat", "distill=kd", "distill.features=1", "trainer.max_epochs=2"]
    words.append("trainer.log_every_n_steps=1")
    losses = []
    for folder, precision, calls in [("float", "auto", 0), ("whole", "int8", 1 + 14)]:
        until_export(*words, f"distill.precision={precision}", f"hydra.run.dir={tmp_path / folder}")
        history = checkpoint_of(tmp_path / folder)["callbacks"]["Monitor"]["history"]
        losses.append(history[0]["train/loss"])
        assert len(lessons) == calls
    assert losses[1] == pytest.approx(losses[0], rel=0.1) and lessons[-1][1].shape[2] == 32
    assert_resumes(tmp_path, [*words, "distill.precision=int8"], 9, capsys)


def test_a_teacher_that_does_not_survive_int8_stays_float():
    module = Module(distillation := paring.Distillation(precision="int8"))
    module.net.block.bn2.bias.data[0] = 1e4
    module.net.fc.weight.data[:, 0] = 0
    with pytest.warns(paring.ParingWarning, match="the teacher stays float, since its logits would be"):
        fit(paring.ASP(), distillation, module=module, max_epochs=1, limit_train_batches=1, limit_val_batches=0)
    assert distillation.integer is None
