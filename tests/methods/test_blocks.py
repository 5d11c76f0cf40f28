"""`shrink=blocks`."""

import copy

import pytest
import torch
from language import text_model
from networks import deep, settled
from running import assert_resumes, train

import paring
from paring.algorithms.greedy import least_harmful


def test_the_block_that_adds_least_goes_and_the_refit_wins_back_much(tmp_path):
    dense, batches = settled(deep()), torch.randn(128, 3, 8, 8).split(32)
    for parameter in dense[1][2].bn2.parameters():
        parameter.data *= 0.3
    errors = []
    for refit in (False, True):
        model = copy.deepcopy(dense)
        assert list(paring.prune_blocks(model, batches, count=1, refit=refit)) == ["1.2"]
        errors.append((model.eval()(batches[0]) - dense(batches[0])).norm())
    assert errors[1] < errors[0] / 2 and not [name for name in model.state_dict() if name.startswith("1.2.")]
    paring.save(model, tmp_path / "model.ckpt")
    assert paring.load(tmp_path / "model.ckpt", deep())(batches[0]).equal(model(batches[0]))


def test_a_transformers_layer_goes():
    model, batches = text_model(), [{"input_ids": torch.randint(5, 17, (8, 9))} for _ in range(4)]
    (name,) = paring.prune_blocks(model, batches, count=1)
    assert name.startswith("bert.encoder.layer.") and model(**batches[0]).logits.shape == (8, 2)
    with pytest.raises(paring.ParingError, match="only 1 blocks can go"):
        paring.prune_blocks(model, batches, count=2)
    with pytest.raises(paring.ParingError, match="count=0 must be at least 1"):
        paring.prune_blocks(model, batches, count=0)


def test_two_blocks_that_stand_in_for_each_other_do_not_both_go():
    def damage(gone):
        return sum({"a": 1, "b": 1.1, "c": 2}[name] for name in gone) + 9 * ({"a", "b"} <= set(gone))

    assert least_harmful(dict.fromkeys("abc", 1.0), damage, 2) == {"a": 1, "c": 3}


@pytest.mark.long
def test_blocks_compose_with_channels_and_resume(tmp_path, tiny, capsys):
    words = [word for word in tiny if not word.startswith(("weights", "model._"))]
    words += ["model._target_=networks.deep", "baseline.epochs=3", "shrink=blocks", "shrink.macs=0.6"]
    words += ["prune=channel", "quant=qat", "distill=kd", "trainer.max_epochs=2"]
    summary = train(tmp_path / "whole", *words)
    assert summary["compressed"]["macs"] < 0.3 * summary["dense"]["macs"] and len(summary["layers"]) == 6
    assert_resumes(tmp_path, words, 5, capsys)


def test_a_block_without_which_the_output_is_nan_is_not_taken_for_harmless():
    class Shift(torch.nn.Sequential):
        def forward(self, x):
            return x + self.shift + 0.01 * super().forward(x)

    class Root(torch.nn.Module):
        def forward(self, x):
            return x.sqrt()

    blocks = [Shift(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)) for _ in range(2)]
    blocks[0].shift, blocks[1].shift = 100.0, 1.0
    model, batches = torch.nn.Sequential(*blocks, Root()), [torch.randn(16, 8) - 50]
    assert list(paring.prune_blocks(model, batches, count=1, refit=False)) == ["1"]
