import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from networks import Residual, Shared, settled
from omegaconf import OmegaConf
from safetensors.torch import save_file, save_model

from paring import ParingError
from paring.config.schema import ModelConfig
from paring.models.builders import build_model, expected_input
from paring.models.weights import load_weights, read_weights


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


def save_as_on_a_gpu(state, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save(state, path)


SETTINGS = {
    "args": argparse.Namespace(lr=0.1),
    "path": Path("x"),
    "cfg": OmegaConf.create({"a": [1]}),
    "best": np.float64(1),
}
WAYS = {
    "bare": torch.save,
    "safetensors": save_file,
    "gpu": save_as_on_a_gpu,
    "old": lambda s, p: torch.save({"state_dict": prefixed(s, "module.")}, p, _use_new_zipfile_serialization=False),
    "model": lambda s, p: torch.save({"model": prefixed(s, "_orig_mod."), "epoch": 3}, p),
    "lightning": lambda s, p: torch.save(
        {"state_dict": prefixed(s, "model._orig_mod."), "hyper_parameters": SETTINGS}, p
    ),
    "no counters": lambda s, p: torch.save({k: v for k, v in s.items() if "num_batches" not in k}, p),
    "half": lambda s, p: torch.save({k: v.half() if v.is_floating_point() else v for k, v in s.items()}, p),
}


@pytest.mark.parametrize("way", WAYS)
def test_files_as_they_come(tmp_path, way):
    state, model = settled(Residual()).half().float().state_dict(), Residual()
    WAYS[way](state, tmp_path / "file")
    assert load_weights(model, read_weights(tmp_path / "file")[0], "file") == []
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_shared_tensor_may_be_stored_once(tmp_path):
    source, model = Shared(), Shared()
    save_model(source, tmp_path / "file")
    load_weights(model, read_weights(tmp_path / "file")[0], "file")
    assert model.second[0].weight.equal(source.second[0].weight)


def test_a_mismatch_names_keys_and_shapes_and_loads_nothing():
    model, state = Residual(), {**Residual(7).state_dict(), "extra": torch.ones(1)}
    del state["stem.1.bias"]
    with pytest.raises(
        ParingError, match=r"(?s)missing: stem.1.bias.*unexpected: extra.*fc.weight is \(7, 32\).*\(3, 32\)"
    ):
        load_weights(model, state, "file")
    assert not model.stem[0].weight.equal(state["stem.0.weight"])


def test_loading_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Residual().state_dict(), "trap": Trap()}, tmp_path / "file")
    with pytest.raises(ParingError, match="could run code"):
        read_weights(tmp_path / "file")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("way", ["bare", "safetensors", "old"])
@pytest.mark.parametrize("length", [0, 5000])
def test_a_truncated_file_is_named(tmp_path, way, length):
    WAYS[way](Residual().state_dict(), tmp_path / "file")
    os.truncate(tmp_path / "file", length)
    with pytest.raises(ParingError, match=r"truncated|damaged"):
        read_weights(tmp_path / "file")


def test_pretrained_torchvision_weights_get_a_fitted_head(monkeypatch):
    source = torchvision.models.mobilenet_v3_small().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: source)
    settings = ModelConfig({"kind": "torchvision", "name": "mobilenet_v3_small", "pretrained": True, "args": None})
    model = build_model(settings, 3, (3, 64, 64))
    assert model.classifier[0].weight.equal(source["classifier.0.weight"]) and len(model.classifier[3].weight) == 3
    assert expected_input(settings)["crop_share"] == 224 / 256


def test_timm_models_bring_their_preprocessing_and_take_the_image_size():
    settings = ModelConfig(
        {
            "kind": "timm",
            "name": "timm/vit_tiny_patch16_224.augreg_in21k",
            "pretrained": False,
            "args": {"depth": 1},
        }
    )
    assert expected_input(settings)["mean"] == (0.5, 0.5, 0.5)
    assert build_model(settings, 3, (3, 32, 32))(torch.zeros(1, 3, 32, 32)).shape == (1, 3)
    with pytest.raises(ParingError, match="resnet18"):
        expected_input(ModelConfig({**settings, "name": "resnett18"}))


def test_timm_models_bring_their_crop_mode():
    assert (
        expected_input(ModelConfig({"kind": "timm", "name": "convnext_tiny.in12k_ft_in1k_384"}))["crop_mode"]
        == "squash"
    )


def test_a_dict_that_contains_itself_is_refused(tmp_path):
    content = {}
    content["model"] = content
    torch.save(content, tmp_path / "loop.pt")
    with pytest.raises(ParingError, match="holds no state dict"):
        read_weights(tmp_path / "loop.pt")
