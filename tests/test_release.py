"""What commit bb41b63 stored, computed and offered. Its files in fixtures/bb41b63 are never made again."""

import csv
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pinned
import pytest
import torch
from fitting import fit
from running import checkpoint_of, config_of, read_json, train, until_export
from safetensors.torch import load_file

import paring
from paring.cli.main import main
from paring.config.defaults import defaults_of
from paring.layers.accounts import masked_share
from paring.run.storage.folder import RunFolder
from paring.targets.onnx.runtime import Session

FILES = Path(__file__).parent / "fixtures" / "bb41b63"
RECORDED = read_json(FILES / "losses.json")
OUTPUTS = load_file(FILES / "outputs.safetensors")
GRIDS = {"weight_bits": 8, "placement": "tensors", "activation_grid": "symmetric"}
FORMER = {
    "qat": GRIDS,
    "lsq": GRIDS,
    "ptq": GRIDS | {"rounding": "gptq", "bias_correction": False, "calibration": "mse"},
}
"""What the configs' defaults for quantization were."""
TARGET = "model._target_=pinned.Narrow"


def assert_released_outputs(actual, name):
    """Another processor may round a tie otherwise, which moves a few samples by a level."""
    errors = (actual - OUTPUTS[name]).abs().amax(1)
    assert errors.max() < 0.1 and (errors > 1e-4).sum() <= 3


def assert_released_run(folder, name):
    checkpoint, then = checkpoint_of(folder), RECORDED["jobs"][name]
    losses = [row["train/loss"] for row in checkpoint["callbacks"]["Monitor"]["history"] if "train/loss" in row]
    assert losses == pytest.approx(then["losses"], rel=0.2, abs=0.03)
    if pinned.arithmetic() == RECORDED["arithmetic"]:
        assert losses == then["losses"]
        assert pinned.digest(checkpoint["state_dict"] | checkpoint["paring"]["evaluated"]) == then["weights"]


@pytest.mark.parametrize("name", ["channel", "lsq", "ptq", "exact", "halfway", "saved"])
def test_a_checkpoint_gives_the_outputs_that_it_gave(name):
    model = paring.load(FILES / ("saved.ckpt" if name == "saved" else name), pinned.Narrow())
    assert_released_outputs(model(OUTPUTS["inputs"]), name)


def test_a_pickled_model_gives_the_outputs_that_it_gave():
    model = torch.load(FILES / "pickled.pt", weights_only=False)
    assert_released_outputs(model(OUTPUTS["inputs"]), "saved")
    model.train()(OUTPUTS["inputs"]).sum().backward()
    assert model.first[0].weight.grad.any()


def test_a_run_exports_what_it_exported(tmp_path):
    assert main(["export", str(FILES / "exact"), TARGET, "-o", str(tmp_path)]) == 0
    assert_released_outputs(Session(tmp_path / "model.onnx")(OUTPUTS["inputs"]), "exact")
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (tmp_path, FILES / "exact")))


def round_in_one_pass(model, batches, bias_correction, **_):
    paring.round_weights(model, batches, bias_correction=bias_correction)


@pytest.mark.parametrize("name", pinned.JOBS)
def test_seeded_losses_repeat(tmp_path, images, name, monkeypatch):
    # The release's `rounding=gptq` took one pass. CHANGELOG.md says that `round_weights` still gives its weights.
    monkeypatch.setattr("paring.methods.ptq.callback.round_in_turn", round_in_one_pass)
    files = [f"data.root={images}", f"weights={FILES / 'dense.safetensors'}"]
    job = pinned.JOBS[name].split()
    kind = next((word[6:] for word in job if word.startswith("quant=")), None)
    then = [f"quant.{key}={value}" for key, value in FORMER.get(kind, {}).items() if f"quant.{key}=" not in str(job)]
    until_export(*pinned.COMMON.split(), *files, *job, *then, "data.flip=true", f"hydra.run.dir={tmp_path}")
    assert_released_run(tmp_path, name)


def test_a_run_that_stopped_halfway_ends_as_it_would_have(tmp_path, images):
    folder = shutil.copytree(FILES / "halfway", tmp_path / "run")
    until_export(f"resume={folder}", TARGET, f"data.root={images}", f"cache_dir={tmp_path / 'cache'}")
    assert_released_run(folder, "halfway")


def test_a_run_that_stopped_while_it_exported_keeps_only_its_own_files(tmp_path):
    folder = shutil.copytree(FILES / "exact", tmp_path / "run")
    (folder / "summary.json").unlink()
    paring.export_safetensors(pinned.Narrow(), folder / "model.safetensors")
    (folder / "masks.png").write_text("mine")
    owned = RunFolder(folder).manifest().owned()
    assert "model.safetensors" in owned and "masks.png" not in owned


def test_stored_runs_keep_the_grids_that_they_began_with():
    for name, rounding in [("ptq", "gptq"), ("halfway", None)]:
        quant = RunFolder(FILES / name).record().config["quant"]
        assert GRIDS.items() <= quant.items() and quant.get("rounding") == rounding and not quant.get("bias_correction")


def test_a_run_on_a_datamodule_with_a_credential_goes_on(tmp_path):
    folder = shutil.copytree(FILES / "datamodule", tmp_path / "run")
    own = ["model._target_=networks.signal_net", "data._target_=samples.SignalModule", "data.token=abcdefgh"]
    assert train(folder, f"resume={folder}", *own, f"cache_dir={tmp_path / 'cache'}")["steps"] == 12


@pytest.mark.filterwarnings("ignore::paring.ParingWarning")
def test_summaries_are_reported(tmp_path):
    assert main(["report", str(FILES), "-o", str(tmp_path)]) == 0
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    stored = {path.parent.name: read_json(path)["exported"]["bytes"] for path in FILES.glob("*/summary.json")}
    assert {row["run"]: int(row["bytes"]) for row in rows} == stored and len(stored) == 4


def test_every_config_key_is_there_with_its_default():
    settled = {"root", "max_epochs"}
    moved = {
        "weight_bits": (8, 7),
        "placement": ("tensors", "auto"),
        "min_agreement": (0.99, None),
        "rounding": ("gptq", "auto"),
        "calibration": ("mse", "relative"),
        "flip": (True, False),
        "log_model": (True, False),
        "workers": (2, None),
    }
    for option, then in read_json(FILES / "defaults.json").items():
        group, _, kind = option.partition("=")
        config = config_of() if not kind else {group: defaults_of(f"{group}/{kind}")}
        sections = {group: then} if kind else {key: value for key, value in then.items() if isinstance(value, dict)}
        for section, values in sections.items():
            for key, value in values.items():
                now = config[section][key]
                assert now == value or key in settled or moved.get(key) == (value, now), (option, key)
        assert kind or then.keys() <= config.keys()


@pytest.mark.long
def test_a_pickle_finds_its_classes_in_a_process_that_has_not_imported_paring():
    code = "import pickle; print(pickle.loads(b'cparing.callbacks.structured\\nChannelPruning\\n.').__module__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "paring.methods.channels.callback\n"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pickled_callbacks_still_work():
    net = fit(*pickle.loads((FILES / "callbacks.pickle").read_bytes()), max_epochs=2)[0].net
    assert masked_share(net) == pytest.approx(0.6, abs=1e-3) and net.fc.mask is None and net.stem[1].frozen
    assert {row["weight_bits"] for row in paring.describe_layers(net)} == {5}
