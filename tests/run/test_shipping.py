"""The file that ships: its size, its targets, and `paring eval` and `paring predict` on it."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from running import onnx_weights, read_json, train
from safetensors.torch import save_file
from samples import CLASSES, write_class_folder
from torchvision import models

from paring.cli.main import main
from paring.data.images.preprocessing import Preprocessing
from paring.targets.onnx import onnx_file
from paring.targets.onnx.runtime import Session

pytestmark = pytest.mark.long

RELEASED = Path(__file__).parents[1] / "fixtures" / "bb41b63"


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped")
    train(folder, *tiny, "prune=obs", "prune.sparsity=0.9", "quant=ptq", "quant.weight_bits=3", "trainer.max_epochs=0")
    return folder


@pytest.fixture
def ask(capsys):
    def ask(*words):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return ask


@pytest.fixture
def refusal(capsys):
    def refusal(*words):
        assert main(list(map(str, words))) == 1
        return capsys.readouterr().err

    return refusal


def test_the_file_alone_scores_what_the_run_reported(run, images, ask, tmp_path):
    summary = read_json(run / "summary.json")
    for source in (run, shutil.copy(run / "model.onnx", tmp_path / "alone.onnx")):
        (found,) = ask("eval", source, f"data.root={images / 'test'}")
        assert (found["score"], found["samples"]) == (summary["exported"]["accuracy"], 90)


def test_eval_scores_the_test_split_and_labels_by_name(run, images, ask, tmp_path):
    answers = ask("predict", run, images)
    right = {answer["input"]: answer["label"] == Path(answer["input"]).parent.name for answer in answers}
    assert len(right) == 243 and np.mean(list(right.values())) > 0.5

    def assert_scores(root, *parts):
        (found,) = ask("eval", run, f"data.root={root}")
        chosen = [hit for path, hit in right.items() if any(str(images / part) in path for part in parts)]
        assert (found["score"], found["samples"]) == (pytest.approx(np.mean(chosen)), len(chosen))

    assert_scores(images, "test")
    shutil.copytree(images / "test" / "red", tmp_path / "one" / "Red")
    assert_scores(tmp_path / "one", "test/red")
    shutil.copytree(images / "test" / "green", tmp_path / "one" / "green")
    assert_scores(tmp_path / "one", "test/red", "test/green")
    for split in ("val", "test"):
        shutil.copytree(images / split, tmp_path / "held out" / split)
    assert_scores(tmp_path / "held out", "test")


def test_predict_gives_the_files_own_probabilities(run, images, ask):
    paths = [images / "test" / name / "0.png" for name in reversed(CLASSES)]
    steps = read_json(run / "summary.json")["preprocessing"]
    pixels = (np.stack([np.asarray(Image.open(path)) for path in paths]) / 255 - steps["mean"]) / steps["std"]
    best = Session(run / "model.onnx")(torch.tensor(pixels).float().permute(0, 3, 1, 2)).softmax(1).max(1)
    assert ask("predict", run, *paths) == [
        {"input": str(path), "label": CLASSES[label], "probability": pytest.approx(probability, abs=1e-3)}
        for path, probability, label in zip(paths, *(part.tolist() for part in best), strict=True)
    ]


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("size", "share"), [((224, 224), 0.95), ((31, 97), 0.875), ((160, 96), 232 / 256), ((8, 8), 1)]
)
def test_preprocessing_is_rebuilt_from_its_description(mode, size, share):
    steps = Preprocessing(size, crop_share=share, interpolation="bicubic", crop_mode=mode).resolved(None, 3)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (70, 133, 3), np.uint8))
    again = Preprocessing.described(json.loads(json.dumps(steps.describe())))
    assert torch.equal(*(side.plain(torch.tensor(side.fit(image))[None]) for side in (steps, again)))


def test_other_names_and_unreadable_images_are_never_passed_over(run, images, ask, refusal, tmp_path, capsys):
    root = shutil.copytree(images / "test", tmp_path / "images")
    (whole,) = ask("eval", run, f"data.root={root}")
    (root / "red").rename(root / "crimson")
    assert "crimson" in refusal("eval", run, f"data.root={root}")
    words = ["eval", run, f"data.root={root}", "data.classes=[blue,green,crimson]"]
    assert ask(*words) == [whole] and "has 3 classes" in refusal(*words[:3], "data.classes=[blue,crimson]")
    (cut := root / "blue" / "cut.png").write_bytes((root / "blue" / "0.png").read_bytes()[:100])
    assert "cut.png" in refusal(*words) and ask(*words, "data.skip_unreadable=true") == [whole | {"skipped": 1}]
    assert main(["predict", str(run), str(cut), str(root / "blue" / "0.png"), "missing.png"]) == 1
    printed = capsys.readouterr()
    assert printed.out.count("0.png: ") == 1 and "cut.png" in printed.err and "missing.png" in printed.err


def test_mistakes_are_named(run, images, refusal, tmp_path):
    model, root = onnx.load(run / "model.onnx"), f"data.root={images}"
    model.ClearField("metadata_props")
    onnx.save(model, tmp_path / "bare.onnx")
    (tmp_path / "empty.onnx").touch()
    for words, cause in {
        (tmp_path / "bare.onnx", root): "how to prepare",
        (tmp_path / "empty.onnx", root): "not an ONNX file",
        (run / "checkpoints" / "last.ckpt", root): "not an ONNX file",
        (tmp_path / "missing.onnx", root): "cannot read",
        (tmp_path, root): "holds no model.onnx",
        (RELEASED / "halfway", root): "resume=",
        (run,): "data.root=DIR",
        (run, root, "data.image_size=16"): "data.image_size",
        (run, f"data.root={images / 'test' / 'red'}"): "paring predict",
    }.items():
        assert cause in refusal("eval", *words)


def test_a_run_says_what_to_ship_and_what_buys_no_time(tmp_path, tiny, capsys, ask, images):
    summary = train(tmp_path, *tiny, "prune=magnitude", "prune.sparsity=0.9", "trainer.max_epochs=0")
    printed, packed = capsys.readouterr().out, tmp_path / "model.packed.onnx"
    assert f"Ship {packed}" in printed and "zeros buy no time" in printed and "shrink=channels" in printed
    assert summary["exported"]["packed_bytes"] == packed.stat().st_size < summary["dense"]["bytes"] / 2
    assert ask("predict", packed, images / "val") == ask("predict", tmp_path / "model.onnx", images / "val")


@pytest.mark.parametrize("target", ["cpu", "openvino", "tensorrt"])
def test_each_target_gets_its_file_and_says_where_it_ran(tmp_path, tiny, images, target, capsys, ask):
    summary = train(tmp_path, *tiny, "quant=ptq", f"target={target}")
    exported, printed = summary["exported"], capsys.readouterr()
    assert ("TensorRT was not run" in printed.out) == (target == "tensorrt") == ("Latency" not in printed.out)
    assert exported["error"] <= exported["explained_error"] and "DISAGREES" not in printed.err
    assert max(abs(weight).max() for weight in onnx_weights(tmp_path / "model.onnx")) == 63
    (found,) = ask("eval", tmp_path, f"data.root={images / 'test'}")
    assert found["score"] == exported["accuracy"] and exported["divergence"] < 0.01
    assert found["measured_in"] == ("OpenVINO" if target == "openvino" else "ONNX Runtime")


def test_a_file_that_is_slightly_wrong_is_refused_though_every_prediction_agrees(tmp_path, tiny, monkeypatch, capsys):
    def louder(model, *args):
        model = deepcopy(model)
        for parameter in model.fc.parameters():
            parameter.data *= 1.01
        return deployable(model, *args)

    deployable = onnx_file.deployable
    monkeypatch.setattr(onnx_file, "deployable", louder)
    assert main(["train", *tiny, f"cache_dir={tmp_path / 'cache'}", f"hydra.run.dir={tmp_path}"]) == 1
    assert "is 1.0% off" in capsys.readouterr().err


def test_a_size_budget_is_met_on_disk(tmp_path, images):
    words = ["model=resnet20", "data=folder", f"data.root={images}", "baseline.epochs=0", "logger=none", "quant=ptq"]
    words += ["calibration.samples=32", "sensitivity.samples=16", "export.latency_seconds=0", "quant.rounding=nearest"]
    summary = train(tmp_path, *words, "quant.size_budget=190000")
    assert 170_000 < (tmp_path / summary["file"]["name"]).stat().st_size <= 190_000


@pytest.fixture(scope="module")
def imagenet(tmp_path_factory):
    """Overrides for a network with ImageNet's head."""
    torch.manual_seed(0)
    save_file(models.squeezenet1_1().state_dict(), path := tmp_path_factory.mktemp("imagenet") / "dense.safetensors")
    words = "model=torchvision model.name=squeezenet1_1 data=folder data.image_size=32 logger=none quant=ptq"
    return [*words.split(), f"weights={path}", "export.latency_seconds=0", "quant.rounding=nearest"]


def test_folders_that_name_the_models_classes_keep_its_head(tmp_path, imagenet):
    root = write_class_folder(tmp_path / "images", {"train": 8}, size=32) / "train"
    for name, own in zip(CLASSES, ("n01440764", "n02102040", "n03888257"), strict=True):
        (root / name).rename(root / own)
    summary = train(tmp_path / "run", *imagenet, f"data.root={root}")
    assert len(summary["classes"]) == 1000 == summary["layers"][-1]["shape"][0]
    assert np.flatnonzero(summary["class_counts"]["test"]).tolist() == [0, 217, 701]


def test_a_file_of_classes_keeps_the_head_and_its_heading_is_refused(tmp_path, imagenet, refusal):
    root = write_class_folder(tmp_path / "images", {"train": 8}, size=32) / "train"
    words, path = [*imagenet, f"data.root={root}", f"data.classes={tmp_path / 'classes.txt'}"], tmp_path / "classes.txt"
    path.write_bytes("\r\n\r\n".join([*map(str, range(997)), *CLASSES]).encode("utf-8-sig"))
    summary = train(tmp_path / "run", *words)
    assert np.flatnonzero(summary["class_counts"]["test"]).tolist() == [997, 998, 999]
    assert summary["classes"][0] == "0" and summary["layers"][-1]["shape"][0] == 1000

    for name, own in zip(CLASSES, ("tench", "goldfish", "hen"), strict=True):
        (root / name).rename(root / own)
    path.write_text("\n".join(["ImageNet", *models.SqueezeNet1_1_Weights.DEFAULT.meta["categories"]]))
    assert "also ImageNet" in refusal("train", *words, f"hydra.run.dir={tmp_path / 'titled'}")


def test_unlabelled_images_give_agreement_and_divergence_alone(tmp_path, imagenet, refusal):
    root = write_class_folder(tmp_path / "images", {"train": 20}, size=32) / "train" / "red"
    summary = train(tmp_path / "run", *imagenet, f"data.root={root}")
    assert {"dense_agreement", "divergence"} <= summary["exported"].keys() and summary["classes"][0] == "tench"
    assert "accuracy" not in {*summary["exported"], *summary["dense"], *summary["compressed"]}
    assert summary["metric"]["name"] == "top_class" and summary["dense"]["score"] == 1
    assert main(["report", str(tmp_path / "run"), "-o", str(tmp_path)]) == 0
    words = [word for word in imagenet if not word.startswith("quant")]
    words += [f"data.root={root}", "task=classification", "quant=qat"]
    assert "label" in refusal("train", *words, f"hydra.run.dir={tmp_path / 'qat'}")
