"""`prune=imp`."""

import pytest
import torch
from effects import zeros
from fitting import Module, fit
from lightning.pytorch.callbacks import LambdaCallback
from running import assert_resumes, train, until_export

import paring
from paring.cli.main import main
from paring.layers.accounts import masked_share

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EFFECTS = {"prune=imp": lambda run: zeros(run, run.start) == 0 and zeros(run, run.live) > 0.5}


class Decaying(Module):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}]


def at_each_start(look, **options):
    seen = []
    watcher = LambdaCallback(on_train_batch_start=lambda trainer, module, *_: seen.append(look(trainer, module.net)))
    fit(paring.IterativePruning(0.75, rounds=2, **options), watcher, module=Decaying())
    return seen


def test_each_round_removes_the_same_share_of_what_is_left():
    seen = at_each_start(lambda _, net: masked_share(net))
    assert seen == pytest.approx([0] * 4 + [0.5] * 4 + [0.75] * 4, abs=1e-3)


@pytest.mark.parametrize(("rewind", "later"), [("learning_rate", [1, 0.5, 0.25, 0.125]), ("none", [0.01] * 4)])
def test_the_rate_is_rewound_or_kept_low(rewind, later):
    seen = at_each_start(lambda trainer, _: trainer.optimizers[0].param_groups[0]["lr"] / 0.05, rewind=rewind)
    assert seen == pytest.approx([1, 0.5, 0.25, 0.125, *later, *later])


def test_a_ticket_starts_from_the_first_weights_and_its_controls_change_one_thing_each():
    def last_round(control):
        def look(_, net):
            return net.block.conv2.deployed().weight.detach().clone()

        return at_each_start(look, rewind="weights", control=control)[8]

    first = Module().net.block.conv2.weight
    ticket, shuffled, redrawn = map(last_round, ("none", "shuffled", "reinitialized"))
    assert ticket.equal(first * (ticket != 0)) and shuffled.equal(first * (shuffled != 0))
    assert (shuffled != 0).sum() == (ticket != 0).sum() and not shuffled.equal(ticket)
    assert (redrawn != 0).equal(ticket != 0) and (redrawn != first).all()


def test_a_models_own_tensors_are_rewound_whatever_their_names_and_the_slots_are_not():
    module, seen, names = Module(), [], ("attention_mask", "quantizer_codes")
    for name in names:
        module.net.register_buffer(name, torch.zeros(()))

    def count_steps(*_):
        steps = [int(module.net.get_buffer(name).add_(1)) for name in names]
        seen.append((steps, module.net.block.conv2.weight_quantizer.state.item()))

    pruning = paring.IterativePruning(0.75, rounds=2, rewind="weights")
    quantization = paring.QAT(weight_quantize_type="moving_average_abs_max")
    fit(pruning, quantization, LambdaCallback(on_train_batch_start=count_steps), module=module)
    steps, observed = zip(*seen, strict=True)
    assert list(steps) == [[step, step] for step in (1, 2, 3, 4)] * 3
    assert list(observed) == sorted(set(observed)) and masked_share(module.net) == pytest.approx(0.75, abs=1e-3)


@pytest.mark.long
def test_a_run_gives_a_point_for_each_round_and_resumes_between_rewindings(tmp_path, tiny, capsys):
    words = [*tiny, "weights=null", "baseline.epochs=2", "prune=imp", "prune.rewind=weights", "prune.sparsity=0.875"]
    rounds = train(tmp_path / "whole", *words)["rounds"]
    assert [point["sparsity"] for point in rounds] == pytest.approx([0.5, 0.75], abs=1e-3)
    assert_resumes(tmp_path, words, rounds[0]["steps"] + 2, capsys)


@pytest.mark.long
def test_weights_that_came_trained_cannot_be_rewound_without_a_file(tmp_path, tiny, capsys):
    words = [*tiny, "prune=imp", "prune.rewind=weights"]
    assert main(["train", *words, f"hydra.run.dir={tmp_path / 'refused'}"]) != 0
    assert "prune.initial=FILE" in capsys.readouterr().err
    weights = next(word for word in tiny if word.startswith("weights="))
    until_export(*words, weights.replace("weights", "prune.initial", 1), f"hydra.run.dir={tmp_path / 'run'}")
