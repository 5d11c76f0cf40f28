"""Folders of images with masks or target images."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from running import config_of, read_json, train

from paring.cli.main import main
from paring.errors import ParingError
from paring.reports.terminal import Bars
from paring.tasks.choice import load_data

SEGMENTER = ["model=custom", "model._target_=networks.per_pixel", "data=folder", "data.batch_size=8", "data.workers=0"]


def scene(index, classes=3):
    """An image whose red level tells each pixel's class, and its mask."""
    draw, mask = np.random.default_rng(index), np.zeros((16, 24), np.uint8)
    for label in range(1, classes):
        top, left = draw.integers(0, 10), draw.integers(0, 16)
        mask[top : top + 6, left : left + 8] = label
    return np.dstack([100 * mask, *draw.integers(0, 60, (2, 16, 24), np.uint8)]), mask


def paletted(mask, palette=(0, 0, 0, 200, 0, 0, 0, 90, 0)):
    image = Image.fromarray(mask)
    image.putpalette([*palette, *[9] * (768 - len(palette))])
    return image


def write(root, store=paletted, classes=3, places=("{split}/images/{n}.png", "{split}/masks/{n}.png")):
    for index, split in enumerate(["train"] * 32 + ["val"] * 6 + ["test"] * 10):
        image, mask = scene(index, classes)
        for place, picture in zip(places, (Image.fromarray(image), store(mask)), strict=True):
            (path := root / place.format(split=split, n=f"{index:02}")).parent.mkdir(parents=True, exist_ok=True)
            picture.save(path)
    return root


def data_of(root, *words):
    return load_data(config_of(*SEGMENTER, f"data.root={root}", "task=segmentation", *words), Bars(enabled=False))


def shuffled_palette(mask):
    order = np.random.default_rng(int(mask.sum())).permutation(3)
    return paletted(np.argsort(order).astype(np.uint8)[mask], np.repeat(order, 3).tolist())


STORES = {
    "palette": (paletted, 3),
    "grey": (Image.fromarray, 3),
    "grey as RGB": (lambda mask: Image.fromarray(mask).convert("RGB"), 3),
    "16 bits": (lambda mask: Image.fromarray(mask.astype(np.uint16)), 3),
    "spread": (lambda mask: Image.fromarray(100 * mask), 3),
    "colours": (lambda mask: paletted(mask, (0, 0, 0, 0, 90, 0, 200, 0, 0)).convert("RGB"), 3),
    "a palette for each file": (shuffled_palette, 3),
    "0 and 255": (lambda mask: Image.fromarray(255 * mask), 2),
    "1 bit": (lambda mask: Image.fromarray(mask > 0), 2),
}


@pytest.mark.parametrize("name", STORES)
def test_every_way_to_save_a_mask_gives_its_classes(tmp_path, name):
    data = data_of(write(tmp_path, *STORES[name]))
    assert len(data.classes) == STORES[name][1]
    assert np.array_equal(next(data.evaluation("test"))[1][0], scene(38, STORES[name][1])[1])


def test_the_names_of_colours_are_shown_and_255_is_not_taken_for_blue(tmp_path):
    write(tmp_path, *STORES["colours"])
    assert "lawn is #005a00, roof is #c80000" in data_of(tmp_path, "data.classes=[none,lawn,roof]").notes[0]
    with pytest.raises(ParingError, match="pure blue"):
        data_of(tmp_path, "data.ignore=255")


def test_masks_are_cropped_with_their_images_and_padding_is_ignored(tmp_path):
    places = "Images/{split}/{n}.PNG", "annotations/{split}/{n}_mask.png"
    images, masks = next(
        data_of(write(tmp_path, places=places), "data.mean=[0,0,0]", "data.std=[1,1,1]").training(0, 0)
    )
    assert (masks == -1).any() and torch.equal((images[:, 0] * 2.55).round().long(), masks.clamp_min(0))


def test_255_is_ignored_beside_small_values_and_asked_about_beside_large_ones(tmp_path):
    write(tmp_path / "void", lambda mask: Image.fromarray(np.where(mask == 2, 255, mask).astype(np.uint8)))
    assert next(data_of(tmp_path / "void").evaluation("test"))[1].unique().tolist() == [-1, 0, 1]
    write(tmp_path / "unclear", lambda mask: Image.fromarray(np.array([0, 128, 255], np.uint8)[mask]))
    with pytest.raises(ParingError, match="255 may be a class"):
        data_of(tmp_path / "unclear")
    assert data_of(tmp_path / "unclear", "data.ignore=null").classes == ["0", "128", "255"]


def test_an_image_without_its_mask_or_with_one_of_another_size_is_named(tmp_path):
    Image.new("L", (5, 5)).save(write(tmp_path, Image.fromarray) / "train/masks/03.png")
    with pytest.raises(ParingError, match=r"03\.png: it is 5 by 5"):
        data_of(tmp_path)
    (tmp_path / "train/masks/03.png").unlink()
    with pytest.raises(ParingError, match=r"no mask or target of the same name: .*03\.png"):
        data_of(tmp_path)


@pytest.mark.long
def test_a_segmenter_is_scored_by_the_mean_iou_of_the_masks_that_it_writes(tmp_path, quick, capsys):
    root, run = write(tmp_path / "data"), tmp_path / "run"
    summary = train(run, *SEGMENTER, *quick, f"data.root={root}", "baseline.epochs=16", "baseline.lr=0.05", "quant=ptq")
    assert "data:image/png" in (run / "report.html").read_text() and summary["test_images"] == 10
    capsys.readouterr()
    assert main(["predict", str(run), str(root / "test/images"), "--out", str(tmp_path / "masks")]) == 0
    ours, truth = (np.stack([*map(Image.open, sorted(f.iterdir()))]) for f in (tmp_path / "masks", root / "test/masks"))
    ious = [((ours == c) & (truth == c)).sum() / ((ours == c) | (truth == c)).sum() for c in range(3)]
    assert summary["metric"]["name"] == "miou" and summary["exported"]["score"] == pytest.approx(np.mean(ious))
    assert summary["exported"]["drop_error"] < 2  # ten images, but thousands of pixels
    assert [row["exported"] for row in summary["by_class"]] == pytest.approx(ious) and min(ious) > 0.5
    assert main(["eval", str(run), f"data.root={root / 'test'}", "--json"]) == 0
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (found["score"], found["samples"]) == (pytest.approx(np.mean(ious)), 10)


def test_target_images_are_scored_by_psnr_and_scanned(tmp_path, quick):
    write(
        tmp_path / "data",
        lambda mask: Image.fromarray(100 * mask),
        places=("{split}/inputs/{n}.png", "{split}/targets/{n}.png"),
    )
    words = [*SEGMENTER, *quick, f"data.root={tmp_path / 'data'}", "task=regression", "baseline.lr=0.02"]
    scan = ["sensitivity.kinds=[unstructured]", "sensitivity.sparsities=[0.9]", f"hydra.run.dir={tmp_path / 'scan'}"]
    assert main(["sensitivity", *words, *scan]) == 0
    table = read_json(tmp_path / "scan/sensitivity.json")
    assert table["metric"]["name"] == "psnr" and table["whole_model"][0]["psnr"] < table["baseline"] - 1 > 15


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large", "fcn_resnet50"])
def test_torchvisions_segmenters_ship(tmp_path, quick, name):
    words = ["model=torchvision", f"model.name={name}", "model.pretrained=false", *SEGMENTER[2:], "data.image_size=64"]
    summary = train(
        tmp_path / "run", *words, *quick, f"data.root={write(tmp_path / 'd')}", "baseline.epochs=3", "quant=ptq"
    )
    assert (
        summary["exported"]["error"] <= summary["exported"]["explained_error"] and summary["exported"]["integer_layers"]
    )


def test_a_segmenter_without_masks_is_refused_for_that(tmp_path, capsys):
    for name in ("cat", "dog"):
        (tmp_path / "d" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "d" / name / "0.png")
    model = ["model=torchvision", "model.name=lraspp_mobilenet_v3_large", "model.pretrained=false"]
    assert main(["train", *model, "data=folder", f"data.root={tmp_path / 'd'}", f"hydra.run.dir={tmp_path / 'r'}"]) == 1
    assert "masks" in capsys.readouterr().err
