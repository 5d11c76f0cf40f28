import os
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from samples import write_class_folder
from torchvision import transforms

from paring import ParingError
from paring.data.batches import ImageData, Shard
from paring.data.images.decoding import decode, image_size
from paring.data.images.folder_images import read_folder
from paring.data.images.preprocessing import Preprocessing
from paring.system.cache import trim_cache


def data_of(root, seed=0, **options):
    collection = read_folder(root, Preprocessing(usual_size=8), **{"cache": root / ".cache"} | options)
    collection.complete_splits(val_share=0.2, test_share=0.2, seed=seed)
    return ImageData(collection, batch_size=4)


def sizes(data):
    return {name: len(indices) for name, indices in data.collection.splits.items()}


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"Train": 10, "VALID": 2, "Test": 3}, (30, 6, 9)),
        ({"train": 10, "test": 3}, (24, 6, 9)),
        ({"TRAIN": 10, "validation": 3}, (24, 6, 9)),
        ({"train": 10}, (18, 6, 6)),
        ({".": 10}, (18, 6, 6)),
    ],
)
def test_splits_are_found_or_made_and_stay_apart(tmp_path, counts, expected):
    data = data_of(write_class_folder(tmp_path, counts))
    assert sizes(data) == dict(zip(("train", "val", "test"), expected, strict=True))
    splits = data.collection.splits.values()
    assert len(torch.cat(list(splits)).unique()) == sum(expected)
    assert all(len(data.collection.labels[indices].bincount().unique()) == 1 for indices in splits)


def test_the_split_follows_its_seed_and_the_fingerprint_the_content(tmp_path):
    root = write_class_folder(tmp_path / "a", {".": 10})
    moved = shutil.copytree(root, tmp_path / "b")
    assert data_of(root).fingerprint == data_of(moved).fingerprint != data_of(root, seed=1).fingerprint
    before = data_of(moved, cache=tmp_path / "cache").fingerprint
    Image.new("RGB", (8, 8)).save(moved / "red" / "0.png")
    assert data_of(moved, cache=tmp_path / "cache").fingerprint != before


def test_a_class_missing_from_a_split_shifts_no_label_and_clutter_is_ignored(tmp_path):
    root = write_class_folder(tmp_path, {"train": 5, "test": 2})
    shutil.rmtree(root / "test" / "blue")
    for split, form in (("train", "NFD"), ("test", "NFC")):
        (root / split / "red").rename(root / split / unicodedata.normalize(form, "rouge foncé"))
    (root / "test" / "green" / "0.png").rename(root / "test" / "green" / "größe 0.PNG")
    for name in (
        ".DS_Store",
        "green/._0.png",
        "green/Thumbs.db",
        "__MACOSX/x.png",
        "green/.ipynb_checkpoints/0.png",
    ):
        (root / "train" / name).parent.mkdir(exist_ok=True)
        (root / "train" / name).write_bytes(b"clutter")
    data = data_of(root)
    assert data.classes == ["blue", "green", "rouge foncé"] and not data.notes
    assert torch.cat([labels for _, labels in data.evaluation("test")]).tolist() == [1, 1, 2, 2]


def test_a_class_called_train_is_a_class(tmp_path):
    root = write_class_folder(tmp_path, {".": 5})
    (root / "red").rename(root / "train")
    assert data_of(root).classes == ["blue", "green", "train"]


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (6, 4), 100), (100, 100, 100)),
        ("palette.gif", Image.new("RGB", (6, 4), (200, 10, 30)).quantize(), (200, 10, 30)),
        ("clear.png", Image.new("RGBA", (6, 4), (0, 0, 0, 0)), (255, 255, 255)),
        ("opaque.png", Image.new("RGBA", (6, 4), (1, 2, 3, 255)), (1, 2, 3)),
        ("cmyk.jpg", Image.new("CMYK", (6, 4), (0, 255, 255, 0)), (255, 0, 0)),
        ("deep.png", Image.fromarray(np.full((4, 6), 100 * 257, np.uint16)), (100, 100, 100)),
        ("deep.tiff", Image.fromarray(np.full((4, 6), 100 * 257, np.uint16)), (100, 100, 100)),
    ],
)
def test_image_modes(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    pixels = Preprocessing().resolved((4, 4), 3).fit(decode(str(tmp_path / name)))
    assert pixels.shape == (4, 4, 3) and np.abs(pixels.astype(int) - colour).max() <= 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
def test_exif_rotation(tmp_path, suffix):
    upright = Image.fromarray(np.repeat([0, 255], 128).reshape(32, 8).astype(np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    path = str(tmp_path / f"turned.{suffix}")
    upright.rotate(90, expand=True).save(path, exif=exif)
    assert image_size(path) == (32, 8)
    assert np.abs(np.asarray(decode(path)).astype(int) - np.asarray(upright)).max() < 8


@pytest.mark.parametrize("size", [(97, 61), (40, 130)])
def test_evaluation_preprocessing_matches_torchvision(size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (*size, 3), np.uint8))
    ours = Preprocessing((28, 28), crop_share=0.875).resolved(None, 3)
    steps = (
        transforms.Resize(32),
        transforms.CenterCrop(28),
        transforms.ToTensor(),
        transforms.Normalize(ours.mean, ours.std),
    )
    actual = ours.plain(torch.tensor(ours.fit(image))[None])[0]
    torch.testing.assert_close(actual, transforms.Compose(steps)(image), rtol=0, atol=0.02)  # one grey level


def huge_png(side=9000):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)) + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize("memory_mb", [0, 100])
@pytest.mark.parametrize(
    ("damage", "reason"),
    [(lambda _: b"", "not an image"), (lambda b: b[:90], "truncated"), (lambda _: huge_png(), "megapixels")],
)
def test_an_unreadable_image_is_named_or_skipped(tmp_path, damage, reason, memory_mb):
    root = write_class_folder(tmp_path, {".": 6})
    bad = root / "green" / "3.png"
    bad.write_bytes(damage(bad.read_bytes()))
    with pytest.raises(ParingError, match=rf"green.3\.png.*{reason}.*skip_unreadable"):
        data_of(root, memory_mb=memory_mb)
    data = data_of(root, memory_mb=memory_mb, skip_unreadable=True)
    assert sum(sizes(data).values()) == 17 and os.path.join("green", "3.png") in data.notes[0]
    for images, labels in data.evaluation("train"):
        assert images.mean((2, 3)).argmax(1).equal(2 - labels)


@pytest.mark.filterwarnings("error")
def test_an_image_that_pillow_warns_of_is_refused_as_too_large(tmp_path):
    (tmp_path / "huge.png").write_bytes(huge_png(10_000))
    with pytest.raises(ParingError, match="megapixels"):
        image_size(str(tmp_path / "huge.png"))


def test_streaming_gives_the_batches_that_memory_does_from_any_position(tmp_path):
    root = write_class_folder(tmp_path, {".": 12})
    Image.new("RGB", (30, 20), "red").save(root / "red" / "large.jpg")
    held, streamed = data_of(root), data_of(root, memory_mb=0)
    assert callable(streamed.collection.images) and held.fingerprint == streamed.fingerprint
    epoch = list(held.training(0, 1))
    torch.testing.assert_close(list(streamed.training(0, 1, start=2)), epoch[2:], rtol=0, atol=0)
    assert not next(held.training(0, 2))[0].equal(epoch[0][0])


def test_augmentation_crops_and_flips():
    preprocessing = Preprocessing(mean=(0,), std=(1 / 255,)).resolved((8, 8), 1)
    image = torch.arange(1, 65, dtype=torch.uint8).reshape(8, 8)
    cropped = preprocessing.cropped(image.expand(300, 8, 8)[..., None], torch.Generator(), pad=1, flip=True)
    views = preprocessing.normalised(cropped)
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1))
    crops = [padded[top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    expected = {tuple(view.flatten().tolist()) for crop in crops for view in (crop, crop.flip(1))}
    assert {tuple(view.round().flatten().tolist()) for view in views} == expected


def test_ranks_share_the_validation_images_with_none_twice(tmp_path):
    data = data_of(write_class_folder(tmp_path, {"train": 4, "val": 3, "test": 1}))
    shards = [
        list(data.sharded_evaluation("val", Shard(rank, 2), lambda y: torch.full_like(y, -1))) for rank in range(2)
    ]
    assert [len(shard) for shard in shards] == [data.batch_count("val", 2)] * 2
    assert sum(int((labels >= 0).sum()) for shard in shards for _, labels in shard) == 9


@pytest.mark.parametrize("size", [(97, 61), (40, 130), (50, 53)])
@pytest.mark.parametrize("mode", ["squash", "border"])
def test_the_other_crop_modes_match_timm(size, mode):
    from timm.data import create_transform

    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (*size, 3), np.uint8))
    ours = Preprocessing((28, 28), crop_share=0.875, crop_mode=mode).resolved(None, 3)
    theirs = create_transform(28, crop_pct=0.875, crop_mode=mode, interpolation="bilinear")
    torch.testing.assert_close(ours.plain(torch.tensor(ours.fit(image))[None])[0], theirs(image), rtol=0, atol=0.02)


def counts_of(data):
    return [sum(counts) for counts in data.class_counts.values()]


@pytest.mark.parametrize(
    "names",
    [
        ("training_set", "test_set"),
        ("training_set/training_set", "test_set/test_set"),
        ("seg_train", "seg_test"),
        ("TrainImages", "TestImages"),
        ("train", "testset"),
    ],
)
def test_splits_are_recognised_by_a_word_in_their_names(tmp_path, names):
    data = data_of(write_class_folder(tmp_path, dict(zip(names, (10, 3), strict=True))))
    assert data.classes == ["blue", "green", "red"] and counts_of(data) == [24, 6, 9]


@pytest.mark.parametrize("parents", [("site_a", "site_b"), ("train/site_a", "train/site_b")])
def test_folders_that_share_their_subfolders_are_refused_unless_they_are_named_as_the_classes(tmp_path, parents):
    root = write_class_folder(tmp_path, dict.fromkeys(parents, 3))
    with pytest.raises(ParingError, match=r"site_a, site_b .* each hold blue, green, red"):
        data_of(root)
    assert data_of(root, classes=["site_b", "site_a"]).classes == ["site_b", "site_a"]


def test_given_classes_set_the_order_and_must_cover_the_folders(tmp_path):
    root = write_class_folder(tmp_path, {".": 5})
    for images, labels in data_of(root, classes=["red", "green", "blue", "absent"]).evaluation("train"):
        assert images.mean((2, 3)).argmax(1).equal(labels)
    with pytest.raises(ParingError, match="lacks blue"):
        data_of(root, classes=["red", "green"])


def test_a_heading_above_the_classes_is_named(tmp_path):
    root = write_class_folder(tmp_path, {".": 5})
    with pytest.raises(ParingError, match="starts with 'Colours'"):
        data_of(root, classes=["Colours", "red", "green", "blue"])
    assert not data_of(root, classes=["red", "green", "blue"]).notes


@pytest.mark.parametrize("link", ["test", "train/yellow", "train/red/more"])
def test_a_dangling_link_is_named(tmp_path, link):
    (write_class_folder(tmp_path, {"train": 5}) / link).symlink_to("unmounted")
    with pytest.raises(ParingError, match=f"{link} is a link to unmounted"):
        data_of(tmp_path)


def test_a_test_split_that_repeats_training_images_is_flagged(tmp_path):
    root = write_class_folder(tmp_path, {"train": 5, "val": 2, "test": 2})
    assert not data_of(root).notes
    shutil.copy(root / "train" / "red" / "0.png", root / "test" / "red" / "other name.png")
    assert data_of(root).notes[0].startswith("1 of the 7 test samples are also in train")


def test_the_layout_of_tiny_imagenet(tmp_path):
    source, root, lines = write_class_folder(tmp_path / "source", {"train": 6, "val": 2}), tmp_path / "tiny", []
    for folder in ("val", "test"):
        (root / folder / "images").mkdir(parents=True)
    for name in ("blue", "green", "red"):
        shutil.copytree(source / "train" / name, root / "train" / name / "images")
        (root / "train" / name / f"{name}_boxes.txt").touch()
        for path in (source / "val" / name).iterdir():
            shutil.copy(path, root / "test" / "images" / f"test_{len(lines)}.png")
            shutil.copy(path, root / "val" / "images" / f"val_{len(lines)}.png")
            lines.append(f"val_{len(lines)}.png\t{name}\t0\t0\t7\t7\n")
    with pytest.raises(ParingError, match="val shares no class with train"):
        data_of(root)
    (root / "val" / "val_annotations.txt").write_text("".join(lines[1:]))
    with pytest.raises(ParingError, match=r"no line for val_0\.png"):
        data_of(root)
    (root / "val" / "val_annotations.txt").write_text("".join(lines))
    data = data_of(root)
    assert data.classes == ["blue", "green", "red"] and counts_of(data) == [15, 3, 6] and "no labels" in data.notes[0]
    assert all(images.mean((2, 3)).argmax(1).equal(2 - labels) for images, labels in data.evaluation("test"))


def test_the_cache_keeps_one_entry_for_a_folder_and_stays_within_its_budget(tmp_path):
    roots, cache = [write_class_folder(tmp_path / name, {".": 5}) for name in "ab"], tmp_path / "cache"
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(roots[0] / "red" / "0.png")
        data_of(roots[0], cache=cache)
    (older,) = cache.iterdir()
    os.utime(older, (older.stat().st_mtime - 9,) * 2)
    data_of(roots[1], cache=cache)
    (cache / "images-mine.npz").write_bytes(bytes(10**5))
    trim_cache(cache, 1.5 * older.stat().st_size / 2**20)
    assert not older.exists() and len(list(cache.iterdir())) == 2


@pytest.mark.parametrize("other", ["test_set", "test_set/unknown", "test_set/blues"])
def test_splits_without_common_classes_are_not_taken_for_classes(tmp_path, other):
    root = write_class_folder(tmp_path, {"training_set": 3})
    shutil.copytree(root / "training_set" / "blue", root / other)
    with pytest.raises(ParingError, match="look like splits"):
        data_of(root)


def test_beside_plainly_named_splits_other_folders_are_left_out(tmp_path):
    data = data_of(write_class_folder(tmp_path, {"train": 10, "val": 2, "test_easy": 3, "test_hard": 4}))
    assert counts_of(data)[2] == 6 and "test_easy, test_hard" in data.notes[0]
