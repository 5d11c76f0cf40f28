"""Detectors, from each family's own outputs to the file with its NMS."""

import copy
import json
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from boxes import Grid, decode, scenes, write_coco
from onnx import TensorProto, helper
from PIL import Image
from running import assert_resumes, build_task, job_of, read_json, train, until_export
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import FrozenBatchNorm2d, box_iou

import paring
from paring.calibration.damage import divergence_for
from paring.cli.main import main
from paring.errors import ParingError
from paring.graph.trees import Targets
from paring.run.baseline import dense_baseline
from paring.scoring.scorer import batch_loss
from paring.targets.onnx.suppression import add_suppression
from paring.tasks.choice import handler_of
from paring.tasks.detection.detectors import as_detector
from paring.tasks.detection.models import decoder_for

OWN = ["task=detection", "task.decode=boxes.decode", "task.loss=boxes.loss"]
NMS = {"size": [64, 64], "least_score": 0.05, "candidates": 1000, "most": 100}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("scenes"), scenes((("train", 96), ("valid", 12), ("test", 24))))


@pytest.fixture(scope="module")
def grid(folder, tmp_path_factory):
    """Overrides for a detector that has learned the scenes."""
    words = ["model=custom", "model._target_=boxes.Grid", "data=folder", f"data.root={folder}", "data.image_size=64"]
    words += [*OWN, "data.classes=[green,red]", "calibration.samples=32", "export.latency_seconds=0", "logger=none"]
    trained = dense_baseline(job_of(*words, "baseline.epochs=20", "baseline.lr=0.01"))
    save_file(trained.state_dict(), weights := tmp_path_factory.mktemp("grid") / "dense.safetensors")
    return [*words, f"weights={weights}"]


def family(name):
    body = nn.Sequential(nn.Conv2d(3, 16, 3, 4, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 4, 1), nn.ReLU())
    body.out_channels, size = [32] if name == "ssd" else 32, {"min_size": 64, "max_size": 64}
    anchors = AnchorGenerator(((16, 32),), ((0.5, 1.0),))
    if name == "ssd":
        model = detection.ssd.SSD(body, DefaultBoxGenerator([[2]], scales=[0.3, 0.6]), (64, 64), 3)
    elif name == "retinanet":
        model = detection.RetinaNet(body, 3, anchor_generator=anchors, **size)
    elif name == "fcos":
        model = detection.FCOS(body, 3, anchor_generator=AnchorGenerator(((16,),), ((1.0,),)), **size)
    else:
        head = detection.faster_rcnn.TwoMLPHead(32 * 49, 32), detection.faster_rcnn.FastRCNNPredictor(32, 3)
        options = {"rpn_anchor_generator": anchors, "box_head": head[0], "box_predictor": head[1]}
        model = detection.FasterRCNN(body, rpn_post_nms_top_n_test=20, **options, **size)
        model.roi_heads.box_roi_pool.featmap_names = ["0"]
    for layer in (m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)):
        nn.init.kaiming_normal_(layer.weight, a=1), nn.init.constant_(layer.bias, 0.2)
    return model.eval()


def detr():
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    body = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = DetrConfig(backbone_config=body, num_queries=8, num_labels=2, init_std=0.2, **sizes)
    return DetrForObjectDetection(config).eval()


def found_by(model, images, **options):
    model = copy.deepcopy(model)
    decoder = as_detector(model, decoder_for(model, (64, 64), **options)).eval().box_decoder
    settings = NMS | {"iou": decoder.iou, "least_score": decoder.least_score, "best_only": decoder.best_only}
    return model, build_task({"kind": "detection", "suppression": settings}, "abc").detections(model(images))


@pytest.mark.parametrize("name", ["ssd", "retinanet", "fcos", "fasterrcnn"])
def test_torchvisions_detectors_find_what_they_find_alone_and_train_by_their_loss(name):
    model, images = family(name), torch.rand(2, 3, 64, 64)
    ours, found = found_by(model, images, first=0)
    for own, theirs in zip(found, model(list(images)), strict=True):
        kept = (theirs["labels"] > 0) & (theirs["boxes"][:, 2:] > theirs["boxes"][:, :2]).all(1)
        count = min(int(kept.sum()), 8)
        assert count > 3 and own["labels"][:count].equal(theirs["labels"][kept][:count])
        torch.testing.assert_close(64 * own["boxes"][:count], theirs["boxes"][kept][:count], atol=1e-3, rtol=0)
        torch.testing.assert_close(own["scores"][:count], theirs["scores"][kept][:count])
    boxes = [torch.tensor([[8.0, 4, 40, 36]]), torch.zeros(0, 4)]
    targets = [{"boxes": own, "labels": torch.ones(len(own), dtype=torch.long)} for own in boxes]
    loss = ours.box_decoder.loss(ours, ours.train()(images)["raw"], [t | {"boxes": t["boxes"] / 64} for t in targets])
    wanted = sum(model.train()(list(images), targets).values())
    assert loss.item() == pytest.approx(wanted.item(), rel=0.5 if name == "fasterrcnn" else 1e-4)


def test_detr_finds_what_its_processor_finds():
    from transformers import DetrImageProcessor

    model, images = detr(), torch.rand(2, 3, 64, 64)
    found = found_by(model, images)[1]
    for own, theirs in zip(found, DetrImageProcessor().post_process_object_detection(model(images), 0), strict=True):
        order = theirs["scores"].argsort(descending=True)
        torch.testing.assert_close(own, {key: theirs[key][order].clamp(0, 1) for key in own})


def other_detr(name):
    import transformers

    sizes = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 32, "num_queries": 8, "num_labels": 2}
    if name == "detr":
        model = detr()
        model.config.auxiliary_loss = True
        return model
    if name == "lw_detr":
        body = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64}
        body = transformers.LwDetrViTConfig(**body, window_block_indices=[0], out_indices=[1, 2], num_windows=4)
        config = transformers.LwDetrConfig(backbone_config=body, projector_scale_factors=[1.0], group_detr=2, **sizes)
    else:
        body = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 16], "depths": [1] * 4, "out_indices": [2, 3, 4]}
        sizes |= {"encoder_in_channels": [16] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
        sizes |= {"encoder_ffn_dim": 32, "num_denoising": 4, "backbone_config": transformers.RTDetrResNetConfig(**body)}
        config = transformers.AutoConfig.for_model(name, initializer_range=0.2, **sizes)
    return transformers.AutoModelForObjectDetection.from_config(config)


@pytest.mark.parametrize("name", ["detr", "rt_detr", "d_fine", "lw_detr"])
def test_a_detector_of_transformers_trains_by_its_whole_loss(name):
    model, images = other_detr(name), torch.rand(2, 3, 64, 64)
    ours = found_by(model, images)[0].train()
    task = build_task(
        {"kind": "detection", "suppression": NMS, "criterion": partial(ours.box_decoder.loss, ours)}, "ab"
    )
    truth = {"boxes": torch.tensor([[0.1, 0.2, 0.5, 0.6]]), "labels": torch.tensor([1]), "kinds": torch.tensor([0])}
    label = {"boxes": torch.tensor([[0.3, 0.4, 0.4, 0.4]]), "class_labels": truth["labels"]}
    for norm in (m for side in (ours, model.train()) for m in side.modules() if isinstance(m, nn.BatchNorm2d)):
        norm.eval()  # Paring also trains those that the library freezes
    torch.manual_seed(1)
    loss = batch_loss(task, ours, images, Targets({"truths": [truth] * 2}, 2))
    torch.manual_seed(1)
    torch.testing.assert_close(loss, model(images, labels=[label] * 2).loss)
    assert ours(images)["boxes"].shape == (2, 8, 4)


@pytest.mark.long
@pytest.mark.parametrize("name", ["rt_detr", "lw_detr"])
def test_a_detector_with_extra_queries_in_training_is_quantized_and_distilled(tmp_path, name):
    targets = [{"boxes": torch.tensor([[8.0, 4, 40, 36]]), "labels": torch.tensor([1])}] * 2
    batches = [(torch.rand(2, 3, 64, 64), targets) for _ in range(6)]
    recipe = "quant=qat distill=kd trainer.max_steps=2 export.latency_seconds=0 logger=none"
    assert paring.compress(other_detr(name), batches, recipe, out=tmp_path).summary["steps"] == 2


def test_a_detector_that_its_library_decodes_otherwise_is_refused():
    model, images = family("ssd"), torch.rand(2, 3, 64, 64)
    ours = found_by(model, images, first=0)[0]
    settings = NMS | {"iou": 0.45, "best_only": False}
    data = SimpleNamespace(typical=images, task={"suppression": settings}, classes="abc")
    handler_of("detection").require_same_as_library({}, data, ours)
    ours.box_decoder.weights = 1, 1, 1, 1
    with pytest.raises(ParingError, match="other boxes in its own library"):
        handler_of("detection").require_same_as_library({}, data, ours)


@pytest.mark.parametrize(("best_only", "own_boxes"), [(False, False), (True, False), (False, True)])
def test_the_files_nms_is_torchvisions(best_only, own_boxes):
    corner = torch.rand(3, 400, *[3] * own_boxes, 2) * 0.8
    given = {"boxes": torch.cat([corner, corner + 0.2], -1), "scores": torch.rand(3, 400, 3) ** 8}
    given["scores"][2] *= 0.04
    values = [helper.make_tensor_value_info(f"x_{key}", TensorProto.FLOAT, x.shape) for key, x in given.items()]
    graph = helper.make_graph([helper.make_node("Identity", [f"x_{key}"], [key]) for key in given], "g", values, [])
    add_suppression(graph, settings := NMS | {"iou": 0.3, "best_only": best_only}, [x.shape for x in given.values()])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(
        None, {f"x_{k}": x.numpy() for k, x in given.items()}
    )
    task = build_task({"kind": "detection", "suppression": settings}, "abc")
    found = task.detections(dict(zip(("boxes", "scores", "labels"), map(torch.from_numpy, outputs), strict=True)))
    torch.testing.assert_close(found, task.detections(given))
    assert len(found[0]["boxes"]) > 30 and not len(found[2]["boxes"])


@pytest.mark.long
def test_a_detector_ships_with_its_nms_and_answers_in_the_images_own_pixels(tmp_path, grid, folder, capsys):
    summary = train(run := tmp_path / "run", *grid, "quant=ptq")
    dense, exported = summary["dense"], summary["exported"]
    assert dense["score"] > 0.3 and abs(exported["score"] - dense["score"]) < 0.05 and exported["integer_layers"] >= 4
    assert "map_small" in exported and (run / "boxes.png").exists() and "boxes" in (run / "README.md").read_text()
    assert [y.name for y in onnxruntime.InferenceSession(run / "model.onnx").get_outputs()] == [
        "boxes",
        "scores",
        "labels",
    ]

    _, name, image, ((label, *box),) = next(s for s in scenes((("train", 96),)))
    image.resize((240, 128)).save(large := tmp_path / f"{name}.png")
    capsys.readouterr()
    assert main(["predict", str(run), str(large), "--json", "--out", str(tmp_path / "drawn")]) == 0
    best = (answer := json.loads(capsys.readouterr().out))["boxes"][0]
    assert best["label"] == label and Image.open(answer["file"]).size == (240, 128)
    assert box_iou(torch.tensor([best["box"]]), torch.tensor([box]) * torch.tensor([3.0, 2, 3, 2])) > 0.6
    alone = subprocess.run([sys.executable, run / "predict.py", "--json", large], capture_output=True, check=True)
    assert json.loads(alone.stdout)["boxes"] == answer["boxes"]

    assert main(["eval", str(run), f"data.root={folder}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(exported["score"])
    assert main(["export", str(run), "model._target_=boxes.Grid", *OWN]) == 0
    assert len(onnxruntime.InferenceSession(run / "export" / "model.onnx").get_outputs()) == 3


@pytest.mark.long
def test_channels_a_pattern_and_int8_train_together_and_resume_exactly(tmp_path, grid, capsys):
    words = [*grid, "shrink=channels", "shrink.sparsity=0.3", "prune=asp", "quant=qat", "trainer.max_epochs=2"]
    exported = train(tmp_path / "whole", *words)["exported"]
    assert exported["sparsity"] >= 0.5 and exported["score"] > 0.1
    assert_resumes(tmp_path, words, 15, capsys)


@pytest.mark.long
def test_without_labels_the_dense_models_boxes_are_the_truth(tmp_path, grid, folder):
    for path in folder.glob("train/*.png"):
        (tmp_path / "photos").mkdir(exist_ok=True)
        (tmp_path / "photos" / path.name).write_bytes(path.read_bytes())
    words = [*grid, f"data.root={tmp_path / 'photos'}", "quant=qat", "trainer.max_epochs=1"]
    summary = train(tmp_path / "run", *words)
    assert summary["dense"]["score"] == pytest.approx(1) and summary["exported"]["score"] > 0.8
    assert main(["sensitivity", *grid, f"hydra.run.dir={tmp_path / 'scan'}"]) == 0
    assert "body.3" in (tmp_path / "scan" / "sensitivity.csv").read_text()


@pytest.mark.long
def test_a_search_finds_a_detector_within_the_drop(tmp_path, grid):
    limits = ["search.max_drop=5", "search.trials=2", "search.goal=size", "export.latency_seconds=0.1"]
    assert main(["search", *grid, *limits, f"hydra.run.dir={tmp_path}"]) == 0
    summary, survey = read_json(tmp_path / "best" / "summary.json"), read_json(tmp_path / "search.json")["survey"]
    assert not survey["features"] and survey["untrained"][0] > 0
    assert summary["metric"]["name"] == "map" and summary["exported"]["score"] > summary["dense"]["score"] - 0.15


@pytest.mark.long
@pytest.mark.parametrize("name", ["ssd", "retinanet", "fcos", "fasterrcnn", "detr", "own"])
def test_each_family_is_compressed_in_one_call(tmp_path, name, grid):
    model = Grid() if name == "own" else detr() if name == "detr" else family(name)
    if name == "own":
        model.load_state_dict(load_file(grid[-1].partition("=")[2]))
    images = torch.rand(40, 3, 64, 64).split(8)
    recipe = "shrink=channels shrink.sparsity=0.4 quant=qat trainer.max_epochs=1 logger=none export.latency_seconds=0"
    recipe += " quant.float_layers=0"  # so tiny a network may be faster in float
    result = paring.compress(model, list(images), recipe, out=tmp_path, decode=decode if name == "own" else None)
    assert result.summary["metric"]["name"] == "map" and result.summary["exported"]["integer_layers"] >= 2
    assert result.summary["dense"]["score"] > 0.95
    assert len(onnxruntime.InferenceSession(result.path).get_outputs()) == 3


@pytest.mark.long
def test_torchvisions_ssdlite_trains_by_name(tmp_path, folder):
    words = ["model=torchvision", "model.name=ssdlite320_mobilenet_v3_large", "model.pretrained=false", "data=folder"]
    words += [f"data.root={folder}", "data.image_size=64", "baseline.epochs=1", "logger=none"]
    until_export(
        *words, "calibration.samples=16", "shrink=channels", "trainer.max_epochs=0", f"hydra.run.dir={tmp_path}"
    )
    assert paring.load(tmp_path)(torch.rand(1, 3, 64, 64))["scores"].shape[2] == 2


def test_a_sequential_is_a_detector_like_any_other():
    model, images = Grid().eval(), torch.rand(2, 3, 64, 64)
    plain, wanted = nn.Sequential(model.body, model.head), found_by(model, images, decode=decode)[1]
    torch.testing.assert_close(found_by(plain, images, decode=decode)[1], wanted)


def test_a_frozen_norm_without_an_epsilon_computes_the_same_and_can_train():
    model, images = Grid().eval(), torch.rand(2, 3, 64, 64)
    model.body[1] = FrozenBatchNorm2d(16, eps=0.0)
    model.body[1].running_var.fill_(1e-5)
    ours = found_by(model, images, decode=decode)[0]
    torch.testing.assert_close(ours(images)["raw"], model(images), atol=1e-4, rtol=1e-4)
    assert ours.train()(images)["raw"].isfinite().all()


@pytest.mark.parametrize("own_boxes", [False, True])
def test_damage_to_a_detector_is_to_the_boxes_that_it_is_sure_of_in_any_order(own_boxes):
    between = divergence_for(build_task({"kind": "detection", "suppression": NMS | {"iou": 0.5}}, "abc")).between
    dense = {"boxes": torch.rand(2, 20, *[3] * own_boxes, 4), "scores": torch.full((2, 20, 3), 0.01)}
    dense["scores"][:, 0, 1] = 0.9

    def moved(rows):
        (boxes := dense["boxes"].clone())[:, rows] += 0.3
        return dense | {"boxes": boxes}

    assert between({key: y.flip(1) for key, y in dense.items()}, dense) < 1e-9
    assert between(moved(slice(1, None)), dense) < 1e-3 < 0.05 < between(moved(0), dense)


@pytest.mark.parametrize("best_only", [False, True])
def test_an_image_without_candidates_has_no_boxes(best_only):
    settings = {"iou": 0.5, "least_score": 0.001, "best_only": best_only, "candidates": 300, "most": 100}
    task = build_task({"kind": "detection", "suppression": settings}, "abc")
    (found,) = task.detections({"boxes": torch.zeros(1, 0, 4), "scores": torch.zeros(1, 0, 3)})
    assert found["boxes"].shape == (0, 4)


def test_a_loss_that_a_librarys_detector_would_not_use_is_refused():
    model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    with pytest.raises(ParingError, match="applies only with task"):
        decoder_for(model, (64, 64), loss=lambda output, targets: 0)


@pytest.mark.long
def test_an_untrained_detector_passes_the_check_against_its_library_and_a_shifted_one_does_not(folder):
    words = ["model=torchvision", "model.name=ssdlite320_mobilenet_v3_large", "model.pretrained=false", "data=folder"]
    job = job_of(*words, f"data.root={folder}", "data.image_size=160")
    model = job.build(pretrained=False)  # all its boxes score alike, so NMS may keep any
    job.handler.require_same_as_library(job.config, job.data, model)
    model.register_forward_hook(lambda _, inputs, output: {**output, "boxes": output["boxes"] + 2})
    with pytest.raises(ParingError, match="finds other boxes"):
        job.handler.require_same_as_library(job.config, job.data, model)
