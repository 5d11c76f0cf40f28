"""`quant=ptq`."""

import pytest
import torch
from effects import CONV
from fitting import LOADER, fit

import paring

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def on_its_grid(run):
    levels = run.final(f"{CONV}.weight").flatten(1) / run.final(f"{CONV}.weight_quantizer.log_step").exp()[:, None]
    return (levels - levels.round()).abs().max() < 1e-3 and levels.abs().max() > 30


EFFECTS = {"quant=ptq": on_its_grid}


def test_post_training_quantization_trains_in_float():
    floating, *_ = fit(paring.ASP(), max_epochs=1)
    quantized, *_ = fit(paring.ASP(), paring.PTQ(rounding="nearest"), max_epochs=1)
    torch.testing.assert_close(quantized.net.fc.weight, floating.net.fc.weight)
    assert {row["weight_bits"] for row in paring.describe_layers(quantized.net)} == {8}


def test_a_checkpoint_from_before_ptq_is_not_passed_off_as_quantized(tmp_path):
    module, trainer, _ = fit(paring.PTQ(), paring.CompressedCheckpoint(tmp_path, "a"), max_epochs=1)
    with pytest.raises(paring.ParingError, match="float"):
        trainer.validate(module, LOADER, tmp_path / "a.ckpt")
