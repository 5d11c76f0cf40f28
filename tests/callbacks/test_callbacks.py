"""The callbacks on a user's own LightningModule and Trainer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fitting import LOADER, Module, fit
from lightning.pytorch import Trainer
from networks import Residual

import paring
from paring.layers.accounts import masked_share
from paring.layers.recipe import recipe_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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
    assert 0.02 < 127 * float(module.net.stem[0].input_quantizer.scale()) < 0.05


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


def test_a_mask_function_is_called_although_the_step_passes_over_its_start():
    def every_other(weight):
        return (torch.arange(weight.numel()) % 2 == 0).reshape(weight.shape)

    method = paring.CustomPruning(target=every_other, start_epoch=0.25, mini_batch_pruning_frequency=1)
    assert masked_share(fit(method, module=TwoOptimizers())[0].net) == pytest.approx(0.5, abs=0.01)


def test_no_update_is_missed_when_the_step_rises_by_two():
    module = fit(paring.GradualPruning(0.9, mini_batch_pruning_frequency=5), module=TwoOptimizers())[0]
    assert masked_share(module.net) == pytest.approx(0.9, abs=1e-3)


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


def test_a_cut_model_is_cut_again_only_for_another_target_and_says_so(tmp_path):
    module = loaded(tmp_path, paring.ChannelPruning(sparsity=0.5), with_settings=True)
    with pytest.raises(paring.ParingError, match="max_ratio"):
        fit(paring.ChannelPruning(sparsity=0.5, max_ratio=0.8), module=copy.deepcopy(module), max_epochs=0)
    with pytest.warns(paring.ParingWarning, match="share of what was left"):
        fit(paring.ChannelPruning(sparsity=0.6), module=module, max_epochs=0)


@pytest.mark.parametrize("make", [paring.MagnitudePruning, paring.SecondOrderPruning])
def test_a_resume_with_a_sparsity_that_would_never_act_is_refused(tmp_path, make):
    fit(make(0.5), max_epochs=1)[1].save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(paring.ParingError, match="other sparsity"):
        fit(make(0.9), resume=tmp_path / "a.ckpt")
