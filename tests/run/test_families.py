"""One member of every family of torchvision's classifiers, and a detector, with random weights."""

import re

import pytest
import torch
import torchvision
from running import train
from samples import write_class_folder

import paring
from paring.targets.onnx.runtime import Session

MEMBERS = ("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "efficientnet_v2_s", "googlenet",
           "inception_v3", "maxvit_t", "mnasnet0_5", "mobilenet_v2", "mobilenet_v3_small", "regnet_x_400mf",
           "regnet_y_400mf", "resnet18", "resnext50_32x4d", "shufflenet_v2_x0_5", "squeezenet1_1", "swin_t",
           "swin_v2_t", "vgg11_bn", "vit_b_32", "wide_resnet50_2")  # fmt: skip
SIZES = {"inception_v3": 96, "maxvit_t": 224}


def test_every_family_has_a_member():
    def families(names):
        return {re.match("[a-z]+", name)[0] for name in names}

    assert families(MEMBERS) == families(torchvision.models.list_models(torchvision.models))


@pytest.mark.slow
@pytest.mark.parametrize("name", MEMBERS)
def test_a_family_is_pruned_quantized_exported_and_loaded(tmp_path, name):
    root, size = write_class_folder(tmp_path / "images", {"train": 8, "val": 2, "test": 4}), SIZES.get(name, 64)
    words = f"model=torchvision model.name={name} model.pretrained=false data=folder data.root={root} logger=none"
    words += f" data.image_size={size} data.batch_size=12 baseline.epochs=1 baseline.lr=1e-5 prune=asp quant=qat"
    words += " trainer.max_epochs=1 optim.lr=1e-6 export.latency_seconds=0"
    summary = train(tmp_path / "run", *words.split())
    assert summary["exported"]["sparsity"] >= 0.5 and summary["coverage"]["zeros"] > 0.4
    assert summary["dense"]["bytes"] > 2.5 * summary["exported"]["bytes"]
    assert not [warning for warning in summary["warnings"] if "batch size" in warning or "on the example" in warning]
    x = torch.randn(5, 3, size, size)
    assert Session(tmp_path / "run" / "model.onnx")(x).shape == paring.load(tmp_path / "run")(x).shape == (5, 3)


@pytest.mark.slow
def test_ssdlite_is_cut_and_its_file_declares_the_one_batch_size_that_it_takes(tmp_path):
    build = torchvision.models.detection.ssdlite320_mobilenet_v3_large
    model, x = build(weights_backbone=None, num_classes=3).eval(), torch.rand(1, 3, 320, 320)
    with pytest.warns(paring.ParingWarning) as caught:
        paring.prune_channels(model, x, sparsity=0.25)
        paring.reestimate_bn(model, [torch.rand(8, 3, 320, 320)])  # or else all scores tie
        paring.export_onnx(model, x, tmp_path / "model.onnx")
    assert any("only the example's batch size" in str(warning.message) for warning in caught)
    session = Session(tmp_path / "model.onnx")
    assert session.session.get_inputs()[0].shape[0] == 1
    assert [y.shape for y in session.outputs(x)] == [y.shape for y in model(x)[0].values()]
