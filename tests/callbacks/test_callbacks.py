"""The callbacks on a user's own LightningModule and Trainer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from networks import Residual, settled
from torch.utils.data import DataLoader, TensorDataset

import paring
from paring.analysis.accounts import masked_share
from paring.layers.recipe import recipe_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GENERATOR = torch.Generator().manual_seed(0)
LOADER = DataLoader(TensorDataset(torch.randn(32, 3, 8, 8, generator=GENERATOR), torch.arange(32) % 3), 8)


class Module(LightningModule):
    def __init__(self, distillation=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.distillation = settled(Residual()).train(), distillation

    def training_step(self, batch):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        return loss if self.distillation is None else self.distillation.loss(loss, logits, batch[0])

    def validation_step(self, batch):
        self.net(batch[0])
        self.log("score", -masked_share(self.net) + 0.001 * self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


def fit(*callbacks, module=None, resume=None, watch=None, **options):
    """The module, the trainer, and what `watch` saw after each batch."""
    module, seen = module or Module(), []
    watcher = LambdaCallback(on_train_batch_end=lambda *_: watch and seen.append(watch(module.net)))
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    saving = any(isinstance(callback, paring.CompressedCheckpoint) for callback in callbacks)
    trainer = Trainer(
        **{"max_epochs": 3, **options}, **quiet, enable_checkpointing=saving, callbacks=[*callbacks, watcher]
    )
    trainer.fit(module, LOADER, LOADER, ckpt_path=resume)
    return module, trainer, seen


def test_the_window_limits_updates_and_the_mask_lasts():
    callback = paring.GradualPruning(
        0.8, initial_sparsity=0.16, start_epoch=1, end_epoch=2.5, mini_batch_pruning_frequency=2
    )
    assert fit(callback, watch=masked_share)[2] == pytest.approx(
        [0] * 4 + [0.16] * 2 + [0.72] * 2 + [0.8] * 4, abs=1e-3
    )


def test_with_regrow_weights_come_back_until_the_last_update():
    def zeros(net):
        return float((net.block.conv2.deployed().weight == 0).float().mean())

    callback = paring.MagnitudePruning(0.5, scope="uniform", regrow=True, end_epoch=2, mini_batch_pruning_frequency=4)
    seen = fit(callback, watch=zeros)[2]
    assert max(seen[:4]) < 0.1 and seen[4:] == [0.5] * 8


def test_a_threshold_and_blocks():
    module, *_ = fit(paring.MagnitudePruning(threshold=0.03, block=(2, 4)), max_epochs=0)
    before, mask = Module().net.block.conv2.weight, module.net.block.conv2.mask
    means = before.abs().reshape(16, 2, 8, 4, 3, 3).mean((1, 3), keepdim=True)
    assert mask.reshape(16, 2, 8, 4, 3, 3).eq(means >= 0.03).all() and 0.1 < mask.float().mean() < 0.9


def test_srste_masks_move_and_always_hold_the_pattern():
    seen = fit(paring.SRSTE(), watch=lambda net: net.block.conv1.mask.clone())[2]
    assert all(paring.check_sparsity(mask) for mask in seen) and not seen[0].equal(seen[-1])


def test_srste_adds_decay_to_pruned_weights_only():
    model = Residual()
    paring.prune_nm(model, straight_through=True)
    model(torch.randn(4, 3, 8, 8)).sum().backward()
    layer = model.block.conv1
    before = layer.weight.grad.clone()
    paring.decay_pruned_weights(model, 0.5)
    assert before[~layer.mask].any()
    torch.testing.assert_close(layer.weight.grad, before + 0.5 * layer.weight * ~layer.mask)


def test_the_freeze_counts_optimizer_steps():
    seen = fit(
        paring.BNFolding(freeze_bn_delay=2),
        watch=lambda net: int(net.stem[1].num_batches_tracked),
        accumulate_grad_batches=2,
    )[2]
    assert seen == [1, 2, 3] + [4] * 9


def test_a_choice_by_hand_outlasts_the_delay():
    folding = paring.BNFolding(freeze_bn_delay=0)
    by_hand = LambdaCallback(on_train_epoch_end=lambda *_: folding.unfreeze_bn())
    assert fit(folding, by_hand, watch=lambda net: net.stem[1].frozen)[2] == [True] * 4 + [False] * 8


def test_the_ema_is_the_warmed_up_average_and_sparse():
    pruning = paring.GradualPruning(0.5, scope="uniform", mini_batch_pruning_frequency=2)
    module, _, seen = fit(paring.EMA(0.4), pruning, watch=lambda net: net.fc.weight.detach().clone())
    average = Module().net.fc.weight
    for step, weight in enumerate(seen):
        decay = min(0.4, (1 + step) / (10 + step))
        average = decay * average + (1 - decay) * weight
    torch.testing.assert_close(module.net.fc.weight, average)
    assert paring.calculate_density(module.net.fc.deployed().weight) == 0.5


def test_only_fully_compressed_epochs_compete_or_stop_the_run(tmp_path):
    watched = {"monitor": "score", "mode": "max"}
    best, stopping = (
        paring.CompressedCheckpoint(tmp_path, **watched),
        paring.CompressedEarlyStopping(**watched, patience=1),
    )
    _, trainer, _ = fit(
        best, stopping, paring.GradualPruning(0.9, end_epoch=4, mini_batch_pruning_frequency=1), max_epochs=5
    )
    assert trainer.global_step == 20
    assert masked_share(paring.load(best.best_model_path, Residual())) == pytest.approx(0.9, abs=1e-3)


@pytest.mark.parametrize("teacher", ["dense", "ema"])
def test_a_users_trainer_resumes_exactly_with_callbacks_in_any_order(tmp_path, teacher):
    def run(order, *more, **options):
        distillation = paring.Distillation(teacher)
        methods = [
            paring.LSQ(),
            paring.EMA(),
            paring.BNFolding(freeze_bn_delay=3),
            paring.ASP(),
            paring.ChannelPruning(macs=0.6),
        ]
        return fit(
            *[*methods, distillation, paring.Reseeding()][::order],
            *more,
            module=Module(distillation),
            **options,
        )[0]

    whole = run(1, paring.CompressedCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    resumed = run(-1, resume=tmp_path / "epoch=0.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_resuming_with_another_structure_is_refused(tmp_path):
    fit(paring.ASP(), max_epochs=1)[1].save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(paring.ParingError, match="masks"):
        fit(paring.ASP(1, 4), resume=tmp_path / "a.ckpt")


def test_testing_a_fresh_module_from_a_checkpoint(tmp_path):
    trained, trainer, _ = fit(paring.ASP(), paring.QAT(), max_epochs=1)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    fresh = Module()
    Trainer(callbacks=[paring.ASP(), paring.QAT()], logger=False, accelerator="cpu").validate(
        fresh, LOADER, tmp_path / "a.ckpt"
    )
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_distillation_follows_hintons_formula_and_the_dense_teacher_stays_dense():
    distillation = paring.Distillation(alpha=0.25, temperature=3)
    module = Module(distillation)
    dense = copy.deepcopy(module.net).eval()
    fit(paring.ASP(), distillation, module=module, max_epochs=1)
    x, logits = torch.randn(5, 3, 8, 8), torch.randn(5, 3)
    soft = (dense(x) / 3).softmax(1)
    expected = 0.75 * 2 + 0.25 * 9 * (soft * (soft.log() - (logits / 3).log_softmax(1))).sum() / 5
    torch.testing.assert_close(distillation.loss(torch.tensor(2.0), logits, x), expected)


def test_post_training_quantization_trains_in_float():
    floating, *_ = fit(paring.ASP(), max_epochs=1)
    quantized, *_ = fit(paring.ASP(), paring.PTQ(rounding="nearest"), max_epochs=1)
    torch.testing.assert_close(quantized.net.fc.weight, floating.net.fc.weight)
    assert {row["weight_bits"] for row in paring.describe_layers(quantized.net)} == {8}


class Scaling(Module):
    """Makes its data in `setup`, and preprocesses in a transfer hook and in the step."""

    def setup(self, stage):
        self.loader = LOADER

    def train_dataloader(self):
        return self.loader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {"image": batch[0] / 10, "label": batch[1]}

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(x=batch["image"] / 10), batch["label"])


def test_calibration_sees_the_input_that_the_step_gives():
    module = Scaling()
    Trainer(max_epochs=0, callbacks=[paring.QAT()], logger=False, limit_val_batches=0, accelerator="cpu").fit(module)
    assert 0.02 < 127 * float(module.net.stem[0].input_quantizer.step()) < 0.05


def test_validating_before_fit_leaves_the_model_dense_and_says_so():
    module = Module()
    with pytest.warns(paring.ParingWarning, match="dense model"):
        Trainer(callbacks=[paring.GradualPruning(0.9)], logger=False, accelerator="cpu").validate(module, LOADER)
    torch.testing.assert_close(module.state_dict(), Module().state_dict(), rtol=0, atol=0)


def test_a_second_fit_prunes_further_and_rival_callbacks_are_refused():
    module = fit(paring.ASP(), max_epochs=1)[0]
    assert masked_share(fit(paring.ASP(1, 4), module=module, max_epochs=1)[0].net) == 0.75
    with pytest.raises(paring.ParingError, match="same slot"):
        fit(paring.ASP(), paring.MagnitudePruning(0.5))


class TwoOptimizers(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.01) for part in (self.net.block, self.net.fc)]


def test_no_update_is_missed_when_the_step_rises_by_two():
    module = fit(paring.GradualPruning(0.9, mini_batch_pruning_frequency=5), module=TwoOptimizers())[0]
    assert masked_share(module.net) == pytest.approx(0.9, abs=1e-3)


def test_a_checkpoint_from_before_ptq_is_not_passed_off_as_quantized(tmp_path):
    module, trainer, _ = fit(paring.PTQ(), paring.CompressedCheckpoint(tmp_path, "a"), max_epochs=1)
    with pytest.raises(paring.ParingError, match="float"):
        trainer.validate(module, LOADER, tmp_path / "a.ckpt")


@pytest.mark.parametrize(
    "make",
    [
        paring.SRSTE,
        paring.QAT,
        lambda: paring.MagnitudePruning(0.3, regrow=True, end_epoch=1, mini_batch_pruning_frequency=2),
    ],
)
def test_training_keeps_the_zeros_that_the_weights_came_with_and_resumes_from_any_weights(tmp_path, make):
    module = Module()
    weight = module.net.block.conv2.weight
    zeros = weight.abs() < weight.abs().quantile(0.8)
    weight.data[zeros] = 0
    fit(make(), paring.Reseeding(), paring.CompressedCheckpoint(tmp_path, "{epoch}", save_top_k=-1), module=module)
    assert not module.net.block.conv2.deployed().weight[zeros].any()
    resumed = fit(make(), paring.Reseeding(), resume=tmp_path / "epoch=0.ckpt")[0]
    torch.testing.assert_close(resumed.state_dict(), module.state_dict(), rtol=0, atol=0)


def loaded(tmp_path, *callbacks, with_settings):
    fit(*callbacks, max_epochs=0)[1].save_checkpoint(tmp_path / "a.ckpt")
    module = Module()
    paring.load(tmp_path / "a.ckpt", module.net).train()
    if not with_settings:  # as in the files of bb41b63
        del recipe_of(module.net)["settings"]
    return module


@pytest.mark.parametrize("with_settings", [True, False])
@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (paring.ASP, 2, 1),
        (paring.SRSTE, 2, 1),
        (paring.MagnitudePruning, 0.5, 0.75),
        (paring.SecondOrderPruning, 0.5, 0.75),
    ],
)
def test_other_pruning_settings_apply_to_a_loaded_model(tmp_path, make, first, second, with_settings):
    module = loaded(tmp_path, make(first), with_settings=with_settings)
    assert masked_share(fit(make(second), module=module, max_epochs=0)[0].net) == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize("with_settings", [True, False])
def test_other_grids_are_refused_for_a_loaded_model_and_its_own_are_taken(tmp_path, with_settings):
    module = loaded(tmp_path, paring.QAT(), paring.BNFolding(), with_settings=with_settings)
    for other, cause in [
        (paring.QAT(weight_bits=4), "weight_bits"),
        (paring.QAT(exclude=["fc"]), "the layers"),
        (paring.LSQ(), "quantize_type"),
        (paring.BNFolding("exact"), "another mode"),
    ]:
        with pytest.raises(paring.ParingError, match=cause):
            fit(other, module=copy.deepcopy(module), max_epochs=0)
    assert fit(paring.QAT(weight_bits=8), paring.BNFolding(freeze_bn_delay=0), module=module)[1].global_step == 12


def test_a_loaded_model_is_not_cut_again_by_the_same_settings(tmp_path):
    module = loaded(tmp_path, paring.ChannelPruning(sparsity=0.5), with_settings=True)
    assert fit(paring.ChannelPruning(sparsity=0.5, score="l1"), module=module, max_epochs=0)[0].net.fc.in_features == 16
