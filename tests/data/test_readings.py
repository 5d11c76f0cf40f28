"""Data is read as it is meant, or refused by name."""

import json
import multiprocessing
from itertools import islice

import numpy as np
import pytest
import torch
from language import prose, tokenizer
from PIL import Image
from running import config_of

from paring.data.batches import WHOLE
from paring.data.tables.labels import are_measurements, numbers_of
from paring.data.tables.text_rows import read_rows
from paring.errors import ParingError
from paring.reports.terminal import Bars
from paring.sources.tables import _classes
from paring.tasks.causal_lm import text_windows
from paring.tasks.choice import load_data

pytestmark = pytest.mark.filterwarnings("ignore::paring.ParingWarning")


def loaded(*words):
    return load_data(config_of("model=custom", "model._target_=networks.per_pixel", *words), Bars(enabled=False))


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path)


def blob(index, value=1):
    mask = np.zeros((32, 32), np.uint8)
    mask[index % 9 : index % 9 + 13, 5:22] = value
    return mask


def photo(index):
    return np.random.default_rng(index).integers(0, 255, (32, 32, 3), np.uint8)


def masks_in(root, store, *words, suffix="png"):
    """The data, and the test split's masks."""
    for index in range(40):
        split = "train" if index < 28 else "val" if index < 32 else "test"
        save(root / split / "images" / f"{index:02}.png", photo(index))
        save(root / split / "masks" / f"{index:02}.{suffix}", store(index))
    data = loaded("data=folder", f"data.root={root}", *words)
    return data, next(data.evaluation("test"))[1].numpy()


def paletted(mask, palette=(0, 0, 0, 128, 0, 0, 0, 128, 0)):
    (image := Image.fromarray(mask)).putpalette(palette)
    return image


def with_stray(mask, value):
    mask[31, 31] = value
    return mask


BINARY = {
    "some 0 and 1": lambda i: blob(i, 1 if i % 10 == 3 else 255),
    "some 0 and 255": lambda i: blob(i, 255 if i % 10 == 3 else 1),
    "some with a palette": lambda i: paletted(blob(i)) if i % 10 == 3 else blob(i, 255),
    "a reversed palette": lambda i: paletted(1 - blob(i), (255,) * 3 + (0,) * 3) if i % 10 == 3 else blob(i, 255),
    "black second in a palette": lambda i: paletted(1 - blob(i), (128, 0, 0, 0, 0, 0)) if i % 10 == 3 else blob(i, 255),
    "a stray 1": lambda i: with_stray(blob(i, 255), i == 3),
    "a stray 100": lambda i: with_stray(blob(i, 255), 100 * (i == 3)),
    "black on a layer": lambda i: np.dstack([0 * photo(i), blob(i, 255)]),
    "red on a white layer": lambda i: np.where(blob(i)[..., None], [255, 0, 0, 255], [255, 255, 255, 0]).astype(
        np.uint8
    ),
}


@pytest.mark.parametrize("name", BINARY)
def test_binary_masks_keep_their_foreground(tmp_path, name):
    data, masks = masks_in(tmp_path, BINARY[name])
    assert len(data.classes) == 2 and np.array_equal(masks, [blob(index) for index in range(32, 40)])


def test_jpeg_masks_are_binary_or_refused(tmp_path):
    data, masks = masks_in(tmp_path / "a", lambda i: blob(i, 255), suffix="jpg")
    assert len(data.classes) == 2 and np.array_equal(masks, [blob(index) for index in range(32, 40)])
    for value in (2, 128):
        with pytest.raises(ParingError, match="is a JPEG"):
            masks_in(tmp_path / str(value), lambda i, v=value: blob(i, v) | blob(i + 4, v * 2 - 1).T, suffix="jpg")


@pytest.mark.parametrize("words", [[], ["data.ignore=255"]])
def test_many_small_classes_stay_apart(tmp_path, words):
    def store(index):
        mask = blob(index, 255)
        mask[28:30, :8] = np.arange(4 * index, 4 * index + 4).repeat(2)
        return mask

    data, masks = masks_in(tmp_path, store, *words)
    assert len(data.classes) == 160 and masks.max() == 159 and (masks == -1).sum() == 8 * 13 * 17


def test_palettes_beside_greys_give_the_same_classes(tmp_path):
    data, masks = masks_in(tmp_path, lambda i: (paletted if i % 2 else np.asarray)(blob(i, 1 + i // 2 % 2)))
    assert len(data.classes) == 3 and masks.max((1, 2)).tolist() == [1, 1, 2, 2] * 2


@pytest.mark.parametrize(
    ("store", "cause"),
    [
        (lambda i: blob(i, 255) | np.pad(np.ones((4, 4), np.uint8), (28, 0)), "255 may be a class"),
        (lambda i: with_stray(blob(i, 1 + i % 2), 77 * (i == 5)), r"05\.png has the value 77"),
        (lambda i: blob(i, (1 + i % 2) * (100 if i < 9 else 1)), "save all masks alike"),
    ],
)
def test_masks_with_two_readings_are_refused(tmp_path, store, cause):
    with pytest.raises(ParingError, match=cause):
        masks_in(tmp_path, store)


def test_voc(tmp_path):
    home = tmp_path / "VOCdevkit/VOC2012"
    for index in range(16):
        save(home / f"JPEGImages/{index}.jpg", photo(index))
    for index in range(12):
        save(
            home / f"SegmentationClass/{index}.png",
            paletted(with_stray(blob(index, 1 + index % 2), 255), [*range(256)] * 3),
        )
        save(home / f"SegmentationObject/{index}.png", blob(index))
    (home / "ImageSets/Segmentation").mkdir(parents=True)
    for name, indices in {"train": range(8), "val": range(8, 12), "trainval": range(12), "test": range(12, 16)}.items():
        (home / f"ImageSets/Segmentation/{name}.txt").write_text("".join(f"{index}\r\n" for index in indices))
    data = loaded("data=folder", f"data.root={tmp_path}")
    assert data.size("test") == 4 and next(data.evaluation("test"))[1].unique().tolist() == [-1, 0, 1, 2]


@pytest.mark.parametrize(
    ("image", "mask", "value", "classes", "labels"),
    [
        ("img_dir/{split}/{n}.png", "ann_dir/{split}/{n}.png", 1, 2, [0, 1]),
        ("images/{split}/ADE_{split}_{n}.jpg", "annotations/{split}/ADE_{split}_{n}.png", 150, 150, [-1, 149]),
        (
            "leftImg8bit/{split}/ulm/ulm_{n}_leftImg8bit.png",
            "gtFine/{split}/ulm/ulm_{n}_gtFine_labelIds.png",
            26,
            19,
            [-1, 13],
        ),
    ],
)
def test_mmseg_ade20k_and_cityscapes(tmp_path, image, mask, value, classes, labels):
    for index in range(12):
        names = {"split": "train" if index < 8 else "val", "n": index}
        save(tmp_path / image.format(**names), photo(index))
        save(tmp_path / mask.format(**names), blob(index, value))
        if "gtFine" in mask:
            save(tmp_path / mask.format(**names).replace("labelIds", "color"), photo(index))
    data = loaded("data=folder", f"data.root={tmp_path}", "task=segmentation")
    assert len(data.classes) == classes and next(data.evaluation("test"))[1].unique().tolist() == labels


def ramp(top):
    return np.linspace(0, top, 1024).reshape(32, 32).astype(np.uint16)


def test_twelve_bits_in_a_16_bit_file_keep_their_levels_and_their_brightness(tmp_path):
    for index in range(12):
        save(tmp_path / "ab"[index % 2] / f"{index}.png", ramp(4095 if index % 2 else 1000))
    words = ["data=folder", f"data.root={tmp_path}", "data.mean=[0,0,0]", "data.std=[1,1,1]"]
    images, _ = next((data := loaded(*words)).evaluation("test"))
    assert data.preprocessing["bit_depth"] == 12 and len(images[1].unique()) == 256
    assert images.amax((1, 2, 3)).tolist() == pytest.approx([1000 / 4095, 1], abs=0.004)
    hot = np.tile(ramp(4095), (2, 2))
    hot[0, 0] = 65535
    save(tmp_path / "a/hot.png", hot)
    with pytest.raises(ParingError, match="bit_depth=12"):
        loaded(*words)
    assert loaded(*words, "data.bit_depth=12").preprocessing["bit_depth"] == 12


def test_16_bit_targets_keep_their_precision(tmp_path):
    for index in range(12):
        save(tmp_path / f"inputs/{index}.png", photo(index))
        save(tmp_path / f"targets/{index}.png", ramp(65535))
    target = next(loaded("data=folder", f"data.root={tmp_path}", "task=regression").evaluation("test"))[1]
    assert np.array_equal((65535 * target[0, 0]).round(), ramp(65535))


@pytest.mark.parametrize(
    "words", [[], ["data.memory_mb=0"], ["data.transforms=[{_target_:torchvision.transforms.v2.RandomInvert}]"]]
)
def test_worker_processes_feed_the_same_batches(images, words):
    data, state = (
        loaded("data=folder", f"data.root={images}", "data.batch_size=16", "data.flip=true", *words),
        torch.get_rng_state(),
    )
    fed = list(data.training_on(torch.device("cpu"), 0, 1, 2, WHOLE))
    torch.testing.assert_close(fed, list(data.training(0, 1, 2)), rtol=0, atol=0)
    assert len(fed) == 5 and torch.get_rng_state().equal(state)
    data.stop_feeding()


def test_the_same_workers_feed_every_epoch_from_any_place(images):
    data, cpu = (
        loaded("data=folder", f"data.root={images}", "data.batch_size=16", "data.workers=2"),
        torch.device("cpu"),
    )
    others, workers = set(multiprocessing.active_children()), []
    for epoch, start, count in [(0, 3, 4), (1, 0, 7), (2, 0, 2), (3, 0, 7), (1, 5, 2)]:
        fed = list(islice(data.training_on(cpu, 0, epoch, start, WHOLE), count))
        torch.testing.assert_close(fed, list(islice(data.training(0, epoch, start), count)), rtol=0, atol=0)
        workers.append(set(multiprocessing.active_children()) - others)
    assert len(workers[0]) == 2 and all(own == workers[0] for own in workers)
    data.stop_feeding()
    assert not any(worker.is_alive() for worker in workers[0])


def test_images_that_fit_on_the_device_are_augmented_there_with_no_wait(images, monkeypatch):
    """The meta device refuses whatever would read a value back, and whatever mixes it with the CPU."""
    monkeypatch.setattr("paring.data.batches.fits_on", lambda device, images: True)
    data = loaded("data=folder", f"data.root={images}", "data.batch_size=16", "data.flip=true")
    others = multiprocessing.active_children()
    fed = list(data.training_on(torch.device("meta"), 0, 1, 2, WHOLE))
    assert [(x.shape, y.shape) for x, y in fed] == [(x.shape, y.shape) for x, y in data.training(0, 1, 2)]
    assert all(x.is_meta and y.is_meta for x, y in fed) and multiprocessing.active_children() == others
    assert data.collection.images.is_cpu


def test_a_folder_is_not_mirrored_unless_asked(tmp_path):
    for index in range(16):
        save(
            tmp_path / ("left", "right")[index % 2] / f"{index}.png",
            (ramp(255).T[:, :: 1 - index % 2 * 2]).astype(np.uint8),
        )
    images, labels = next(loaded("data=folder", f"data.root={tmp_path}", "data.pad=0").training(0, 0))
    assert (images[:, 0, 0, 0] > images[:, 0, 0, -1]).long().equal(labels)


@pytest.mark.parametrize(
    ("cells", "decimal", "numbers"),
    [
        ("950|1.250|12.500", "comma", [950, 1250, 12500]),
        ("950|1.250|12.500", "point", [950, 1.25, 12.5]),
        ("1,622.75|980.5|3", None, [1622.75, 980.5, 3]),
        ("1.622,75|980,5|3", None, [1622.75, 980.5, 3]),
        ("12.5%|7 %|0", None, [12.5, 7, 0]),
        ("$1,200.50|-$3.25|1 200", None, [1200.5, -3.25, 1200]),
        ("1.234|2.345|0.500", None, [1.234, 2.345, 0.5]),
    ],
)
def test_formatted_numbers_are_numbers(cells, decimal, numbers):
    assert numbers_of(cells.split("|"), "y", decimal) == numbers


@pytest.mark.parametrize(
    ("labels", "key"),
    [
        (["950", "1.250", "12.500"], "data.decimal"),
        (["1.5", "2,5"], "data.decimal"),
        ([str(100 + 7 * n) for n in range(300)], "task=regression"),
        ([str(18 + n % 60) for n in range(900)], "task=regression"),
        (["250.00", "401.90", "250.01"] * 20, "task=classification"),
        (["1,2", "1", "2,3", "3"] * 20, "task=classification"),
        ([f"{n}%" for n in range(100)], "task=regression"),
        ([f"{n / 7:.1f} kg" for n in range(100)], "no unit"),
        ([f"{n}.{n + 101} €" for n in range(1, 100)], "data.decimal"),
        ([f"{a}.{b}" for a in (1, 2, 3) for b in range(1, 12)], "task=classification"),
    ],
)
def test_a_column_with_two_readings_is_refused_with_the_key_that_settles_it(labels, key):
    with pytest.raises(ParingError, match=key):
        are_measurements(labels)


def test_plain_columns_need_no_key():
    assert not are_measurements([str(n % 77) for n in range(900)]) and not are_measurements(["-1", "1", "1"])
    assert are_measurements([f"{n * 13.37:,.2f}" for n in range(200)]) and are_measurements(
        [f"{n / 7:.1f}%" for n in range(99)]
    )


def classes_in(folder, text, *words):
    (folder / "train.tsv").write_text(text)
    config = config_of("model=custom", "model._target_=x.y", "data=table", f"data.root={folder}", *words)
    return _classes(config, read_rows(folder, None, "label"))


def table(*labels):
    return "text\tlabel\n" + "".join(f"words\t{label}\n" for label in labels)


@pytest.mark.parametrize(
    "labels",
    [
        ("01", "1", "2"),
        ("0", "1", "-1"),
        ("yes", "no", "NA"),
        ("a", "b", "#N/A"),
        ("a", "b", "n.a."),
        ("0", "1", "-999"),
        ("a", "b", "b,a"),
    ],
)
def test_labels_that_may_be_no_class_of_their_own_need_the_list(tmp_path, labels):
    with pytest.raises(ParingError, match=r"data\.classes"):
        classes_in(tmp_path, table(*labels))
    assert classes_in(tmp_path, table(*labels), f"data.classes={list(labels)}") == list(labels)


def test_a_repeated_header_and_a_spreadsheets_quotation_marks_are_no_classes(tmp_path):
    assert classes_in(tmp_path, table('"cats, big"', "dogs") + table("dogs").upper().replace("DOGS", "dogs")) == [
        "cats, big",
        "dogs",
    ]
    assert classes_in(tmp_path, table("01", "02", "-1.5")[: -len("words\t-1.5\n")]) == ["01", "02"]


@pytest.mark.parametrize("labels", [("0", "1"), ("bad", "good")])
def test_a_heading_in_the_list_of_classes_is_refused(tmp_path, labels):
    with pytest.raises(ParingError, match="heading"):
        classes_in(tmp_path, table(*labels), f"data.classes=[{'sentiment' if '0' in labels else 'Label'},bad,good]")


def test_json_lines_may_change_a_columns_type(tmp_path):
    rows = [{"id": 1, "text": "a", "label": 1, "more": {"x": 1}}, {"id": "b7", "text": "b", "label": "0", "more": 3}]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read_rows(tmp_path, ["text"], "label").labels == ["1", "0"]


def test_windows_are_those_of_the_whole_text_and_each_has_its_start_token(tmp_path, monkeypatch):
    monkeypatch.setattr(text_windows, "_PIECE", 101)
    text = prose(700, 0)
    whole = torch.tensor(tokenizer()(text)["input_ids"])
    assert text_windows.windows_of(text, "a", tokenizer(), 26, start_token=False).flatten().equal(whole)
    windows = text_windows.windows_of(text, "a", tokenizer(), 26)
    assert (windows[:, 0] == whole[0]).all() and windows[:, 1:].flatten().equal(whole[1:701])
    assert text_windows.windows_of(text, "a", tokenizer(), 26, 3).equal(windows[:3])
    (lines := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"id": 1, "text": word}) + "\n" for word in text.split())
    )
    assert text_windows.windows_of(text_windows.read_texts(lines, tokenizer()), "a", tokenizer(), 26).equal(windows)


def test_test_text_is_taken_out_of_the_training_text_wherever_it_lies(tmp_path):
    texts = {"test": (test := prose(93, 1)), "train": f"{prose(317, 2)} {test} {prose(600, 3)}"}
    settings = config_of(
        "model=hf", "model.name=x", "data=text", *(f"data.{n}={tmp_path / n}" for n in ("train", "test"))
    )["data"]
    data = text_windows.text_windows(texts, settings, tokenizer(), 32)
    assert "4 windows of data.train hold test text" in data.notes[0] and data.size("train") + data.size("val") == 28
    with pytest.raises(ParingError, match="two different texts"):
        text_windows.text_windows({**texts, "train": test}, settings, tokenizer(), 32)


def with_lesion(index):
    mask = np.full((32, 32), 255, np.uint8)
    mask[:2], mask[9:12, 9:12] = 0, 128
    return mask


def test_a_small_class_in_every_mask_is_no_blemish(tmp_path):
    data, masks = masks_in(tmp_path, with_lesion, "data.classes=[air,lesion,organ]")
    assert data.classes == ["air", "lesion", "organ"] and (masks == 1).sum() == 9 * len(masks)


def test_lossy_webp_masks_are_cut_at_half(tmp_path):
    data, masks = masks_in(tmp_path, lambda index: blob(index, 255), suffix="webp")
    assert len(data.classes) == 2 and np.array_equal(masks, [blob(index) for index in range(32, 40)])


def test_minus_one_is_not_scored(tmp_path):
    data, masks = masks_in(tmp_path, lambda i: blob(i, 2).astype(np.int32) - np.eye(32, dtype=np.int32), suffix="tif")
    assert data.classes == ["0", "1", "2"] and masks.min() == -1


@pytest.mark.parametrize("odd", [[255, 0, 0], [255, 255, 255, 255]])
def test_masks_that_are_saved_in_two_ways_are_refused(tmp_path, odd):
    with pytest.raises(ParingError, match="save all masks alike"):
        masks_in(tmp_path, lambda i: blob(i)[..., None] * np.array(odd, np.uint8) if i % 10 == 3 else blob(i, 255))


def test_one_bright_file_does_not_set_the_scale_of_all(tmp_path):
    for index in range(8):
        save(tmp_path / "ab"[index % 2] / f"{index}.png", photo(index)[..., 0] * np.uint16(16 if index else 256))
    with pytest.raises(ParingError, match=r"data\.bit_depth"):
        loaded("data=folder", f"data.root={tmp_path}")


def test_json_lines_hold_numbers_only_where_they_have_no_quotation_marks(tmp_path):
    for labels, typed in ((("1.250", "950"), True), (('"1.250"', '"950"'), False)):
        lines = (f'{{"text": "a", "label": {label}, "note": "\\ud83d"}}\n' for label in labels)
        (tmp_path / "train.jsonl").write_text("".join(lines))
        assert read_rows(tmp_path, ["text"], "label").typed == typed


def test_a_repeated_header_beside_an_index_and_quotation_marks_on_every_text_are_left_out(tmp_path):
    rows = [f'{index}\t"word"\t{index % 2}' for index in range(4)]
    (tmp_path / "train.tsv").write_text("\n".join(["\ttext\tlabel", *rows]))
    assert read_rows(tmp_path, None, "label").texts == [("word",)] * 4
    (tmp_path / "train.tsv").write_text("\n".join(["\ttext\tlabel", *rows, "4\ttext\tlabel", *rows]))
    assert read_rows(tmp_path, None, "label").labels == ["0", "1"] * 4


@pytest.mark.parametrize("labels", [("0", "1", "3"), ("a", "b", "c", "d")])
def test_any_heading_above_the_classes_is_refused(tmp_path, labels):
    with pytest.raises(ParingError, match="If that is a heading"):
        classes_in(tmp_path, table(*labels), "data.classes=[Emotion,a,b,c,d]")
