"""Reading boxes from the layouts that labelling tools write, and scoring them."""

import contextlib
import io
import json
import shutil

import pytest
import torch
from boxes import HEIGHT, WIDTH, scenes, write_coco, write_voc, write_yolo
from PIL import Image
from running import build_task, config_of
from torchvision.ops import box_convert

from paring.errors import ParingError
from paring.graph.trees import Targets
from paring.reports.terminal import Bars
from paring.scoring.scorer import evaluate
from paring.tasks.choice import load_data
from paring.tasks.detection.batches import read_batch

FEW = (("train", 7), ("valid", 3), ("test", 6))
NMS = {"iou": 0.5, "size": [64, 64], "least_score": 0.001, "best_only": False, "candidates": 1000, "most": 100}


def data_in(root, *words):
    model = ["model=torchvision", "model.name=ssdlite320_mobilenet_v3_large", "model.pretrained=false"]
    config = config_of(*model, "data=folder", f"data.root={root}", "data.image_size=64", *words)
    return load_data(config, Bars(enabled=False))


def truths_of(data, split="test"):
    return [truth for _, target in data.evaluation(split) for truth in target.value["truths"]]


@pytest.mark.parametrize("tool", ["roboflow", "cvat"])
@pytest.mark.parametrize("write", [write_coco, write_yolo, write_voc])
def test_every_layout_gives_the_boxes_that_were_drawn(tmp_path, write, tool):
    data = data_in(write(tmp_path / "a", scenes(FEW), tool))
    assert data.classes == ["green", "red"] and [data.size(s) for s in ("train", "val", "test")] == [7, 3, 6]
    drawn = [sorted(boxes) for split, _, _, boxes in scenes(FEW) if split == "test"]
    for truth, boxes in zip(truths_of(data), drawn, strict=True):
        pixels = (truth["boxes"] * torch.tensor([WIDTH, HEIGHT] * 2)).round().int().tolist()
        assert [(data.classes[n], *box) for n, box in zip(truth["labels"], pixels, strict=True)] == boxes
    assert data.fingerprint == data_in(write_voc(tmp_path / "b", scenes(FEW))).fingerprint and not data.notes


def test_label_studios_export_has_no_splits_and_names_files_by_their_upload(tmp_path):
    write_coco(tmp_path, [("images", *rest) for _, *rest in scenes([("train", 30)])])
    content = json.loads((old := tmp_path / "images" / "_annotations.coco.json").read_text())
    old.unlink()
    for entry in content["images"]:
        entry["file_name"] = f"..\\media\\upload\\1\\{entry['file_name']}"
    (tmp_path / "result.json").write_text(json.dumps(content))
    data = data_in(tmp_path)
    assert sum(len(truth["boxes"]) for split in data.sizes for truth in truths_of(data, split)) == 35


@pytest.mark.parametrize("stated_upright", [True, False])
def test_boxes_follow_an_image_that_exif_turns(tmp_path, stated_upright):
    found = list(scenes(FEW))
    (exif := Image.Exif())[274] = 6
    root, (_, name, image, ((_, left, top, right, bottom),)) = write_coco(tmp_path / "turned", found), found[10]
    image.transpose(Image.Transpose.ROTATE_90).save(root / "test" / f"{name}.png", exif=exif)
    if not stated_upright:
        content = json.loads((file := root / "test" / "_annotations.coco.json").read_text())
        content["images"][0] |= {"width": HEIGHT, "height": WIDTH}
        content["annotations"][0]["bbox"] = [top, WIDTH - right, bottom - top, right - left]
        file.write_text(json.dumps(content))
    assert data_in(root).fingerprint == data_in(write_coco(tmp_path / "upright", found)).fingerprint


def test_boxes_of_no_area_or_beyond_the_image_are_counted_and_named(tmp_path):
    found = list(scenes(FEW))
    found[10][3][:] = [("red", 5, 5, 5, 9), ("red", 90, 5, 99, 9), ("green", -8, 0, 40, 32)]
    data = data_in(write_voc(tmp_path, found))
    assert [(note[:7], note.endswith("te00.png.")) for note in data.notes] == [("2 boxes", True), ("1 boxes", True)]
    assert truths_of(data)[0]["boxes"].tolist() == [[0, 0, 0.5, 0.5]]


@pytest.mark.parametrize(
    ("line", "cause"), [("2 0.5 0.5 0.1 0.1", "needs a class"), ("0 10 10 30 30", "shares from 0 to 1")]
)
def test_a_yolo_line_that_cannot_be_right_is_named(tmp_path, line, cause):
    (write_yolo(tmp_path, scenes(FEW)) / "test" / "labels" / "te00.txt").write_text(line)
    with pytest.raises(ParingError, match=f"te00.txt.*{cause}"):
        data_in(tmp_path)


@pytest.mark.parametrize("ending", [b"\r", b"\r\n"])
def test_other_line_endings_give_the_same_boxes(tmp_path, ending):
    expected = data_in(write_yolo(tmp_path, scenes(FEW))).fingerprint
    for path in tmp_path.rglob("*.txt"):
        path.write_bytes(path.read_bytes().replace(b"\n", ending))
    assert data_in(tmp_path).fingerprint == expected


def test_an_empty_coco_file_is_no_split_without_labels(tmp_path):
    (write_coco(tmp_path, scenes(FEW)) / "test" / "_annotations.coco.json").write_text("")
    with pytest.raises(ParingError, match="is not valid JSON"):
        data_in(tmp_path)


def test_a_classifier_on_boxes_is_told_what_they_need(tmp_path):
    with pytest.raises(ParingError, match="needs a detector"):
        data_in(write_coco(tmp_path, scenes(FEW)), "model.name=resnet18")


def test_augmented_boxes_stay_on_their_objects(tmp_path):
    data = data_in(write_voc(tmp_path, scenes()), "data.flip=true")
    for images, target in data.training(0, 0):
        for image, truth in zip(images, target.value["truths"], strict=True):
            for (left, top, right, bottom), label in zip(
                (truth["boxes"] * 64).round().int(), truth["labels"], strict=True
            ):
                assert image[1 - label, top:bottom, left:right].mean() > 0.85


def test_the_score_is_pycocotools_own_over_the_whole_split():
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    task, batches, true, found = build_task({"kind": "detection", "suppression": NMS}, "abc"), [], [], []
    for image in range(12):
        corner, labels, kinds = torch.rand(5, 2) / 2, torch.randint(3, (5,)), (torch.rand(5) < 0.2).long()
        boxes = torch.cat([corner, corner + 0.03 + torch.rand(5, 2) * 0.4], 1)
        output = {"boxes": (boxes.repeat(2, 1) + 0.01 * torch.randn(10, 4))[None], "scores": torch.rand(1, 10, 3)}
        truth = {"boxes": boxes, "labels": labels, "kinds": kinds, "size": torch.tensor([300, 300])}
        batches.append((output, Targets({"truths": [truth]}, 1)))
        for side, listed, key in ((truth, true, "kinds"), (task.detections(output)[0], found, "scores")):
            for box, label, more in zip(
                box_convert(300 * side["boxes"], "xyxy", "xywh"), side["labels"], side[key], strict=True
            ):
                entry = {"id": len(listed) + 1, "image_id": image, "category_id": int(label), "bbox": box.tolist()}
                listed.append(entry | {"area": float(box[2] * box[3]), "iscrowd": int(more), "score": float(more)})
    with contextlib.redirect_stdout(io.StringIO()):
        (whole := COCO()).dataset = {"annotations": true, "info": {}}
        whole.dataset |= {"images": [{"id": n} for n in range(12)], "categories": [{"id": n} for n in range(3)]}
        whole.createIndex()
        theirs = COCOeval(whole, whole.loadRes(found), "bbox")
        theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    ours = evaluate(task, *zip(*batches, strict=True))
    names = "map", "map50", "map_small", "map_medium", "map_large"
    assert [ours[name] for name in names] == pytest.approx(theirs.stats[[0, 1, 3, 4, 5]]) and ours["map"] > 0.05


@pytest.mark.parametrize("write", [write_coco, write_voc])
def test_a_crowd_or_a_difficult_box_counts_neither_when_it_is_found_nor_when_it_is_missed(tmp_path, write):
    found = list(scenes(FEW))
    found[10][3][:] = [("red", 0, 0, 20, 16), ("red", 40, 32, 80, 64, "hard")]
    target = Targets({"truths": truths_of(data_in(write(tmp_path, found)))[:1]}, 1)
    task, boxes = build_task({"kind": "detection", "suppression": NMS}, "ab"), [[0, 0, 0.25, 0.25], [0.5, 0.5, 1, 1]]
    for hard in (0.0, 0.9):
        output = {"boxes": torch.tensor([boxes]), "scores": torch.tensor([[[0, 0.5], [0, hard]]])}
        assert evaluate(task, [output], [target])["map"] == pytest.approx(1)


def test_nothing_that_the_yaml_does_not_name_is_read(tmp_path):
    expected = data_in(write_yolo(tmp_path, scenes(FEW), "cvat")).fingerprint
    for stray in ("runs/detect/val/labels/te00.txt", "labels_old/test/te00.txt"):
        (tmp_path / stray).parent.mkdir(parents=True)
        (tmp_path / stray).write_text("0 0.2 0.2 0.1 0.1")
    for stray in ("runs/detect/val/te00.png", "runs/detect/val/results.png", "images/more.png"):
        Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / stray)
    (tmp_path / "yolo11n.yaml").write_text("nc: 80\nbackbone: []\n")
    (tmp_path / "data.yaml").rename(tmp_path / "scenes.yml")
    assert data_in(tmp_path).fingerprint == expected


@pytest.mark.parametrize(
    "start", ["", "path: ../datasets/scenes\n", "path: C:\\Users\\me\\scenes\n", "path: /content\n"]
)
def test_the_yamls_splits_count_and_not_the_folders_names(tmp_path, start):
    write_yolo(tmp_path, scenes(FEW), "cvat")
    (tmp_path / "data.yaml").write_text(f"{start}train: images/test\nval: images/train\ntest: [images/valid]\nnc: 2\n")
    data = data_in(tmp_path)
    assert [data.size(s) for s in ("train", "val", "test")] == [6, 7, 3] and data.classes == ["class_0", "class_1"]


def test_a_split_without_any_label_file_is_no_split_of_negatives(tmp_path):
    shutil.rmtree(write_yolo(tmp_path, scenes()) / "test" / "labels")
    data = data_in(tmp_path)
    assert sum(data.sizes.values()) == 60 and sum(data.class_counts["test"]) and "12 images" in data.notes[0]


def test_the_published_voc_and_one_split_of_coco_are_read(tmp_path):
    expected = data_in(voc := write_voc(tmp_path / "voc", scenes(FEW), "cvat")).fingerprint
    for masks in ("SegmentationClass", "SegmentationObject"):
        shutil.copytree(voc / "JPEGImages", voc / masks)
    assert data_in(voc).fingerprint == expected
    coco = write_coco(tmp_path / "coco", scenes([("train", 3), ("valid", 30)]), "cvat")
    shutil.rmtree(coco / "images" / "train")
    assert sum(data_in(coco).sizes.values()) == 30


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("annotations.xml", '<annotations><image name="a.png"><box label="cat" xtl="1"/></image></annotations>'),
        ("metadata.jsonl", '{"file_name": "a.png", "objects": {"bbox": [[1, 1, 5, 5]], "category": [0]}}'),
        ("_annotations.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,9,9,cat,1,1,5,5"),
        ("a.json", '{"shapes": [{"label": "cat", "points": [[1, 1], [5, 5]], "shape_type": "rectangle"}]}'),
    ],
)
def test_boxes_in_a_form_that_is_not_read_do_not_pass_for_none(tmp_path, name, content):
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    (tmp_path / name).write_text(content)
    with pytest.raises(ParingError, match=f"{name} holds boxes"):
        data_in(tmp_path)


def test_an_objects_size_is_the_area_that_coco_gives_and_not_its_boxes(tmp_path):
    found = list(scenes(FEW))
    found[10][3][:] = [("red", 0, 0, 40, 32)]
    content = json.loads((file := write_coco(tmp_path, found) / "test" / "_annotations.coco.json").read_text())
    content["annotations"][0]["area"] = 900
    file.write_text(json.dumps(content))
    output = {"boxes": torch.tensor([[[0, 0, 0.5, 0.5]]]), "scores": torch.tensor([[[0, 0.5]]])}
    target = Targets({"truths": truths_of(data_in(tmp_path))[:1]}, 1)
    scores = evaluate(build_task({"kind": "detection", "suppression": NMS}, "ab"), [output], [target])
    assert scores["map_small"] == pytest.approx(1) and "map_medium" not in scores


def test_a_callers_targets_are_read_in_each_librarys_form_or_refused():
    images, corners = torch.zeros(2, 3, 10, 20), torch.tensor([[2.0, 2, 10, 6]])
    own = [{"image_id": 3}, {"boxes": corners, "labels": torch.tensor([1])}]
    processed = [{"boxes": box, "class_labels": [1] * len(box)} for box in ([], [[0.3, 0.4, 0.4, 0.4]])]
    for targets in (own, processed):
        empty, full = read_batch(images, targets, None)[1]["truths"]
        assert empty["boxes"].shape == (0, 4) and full["labels"].tolist() == [1]
        torch.testing.assert_close(full["boxes"], torch.tensor([[0.1, 0.2, 0.5, 0.6]]))
    for targets in (corners, [{"bbox": corners}] * 2, [{"boxes": corners}] * 2):
        with pytest.raises(ParingError, match="a dict for each image"):
            read_batch(images, targets, None)
