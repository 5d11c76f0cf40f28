"""Which images of a folder `paring eval` scores."""

from PIL import Image

from paring.data.images.folders import labelled_images


def test_a_test_folder_without_labels_gives_way_to_the_validation_folder(tmp_path):
    for name in ("val/cat/1.png", "val/dog/2.png", "test/3.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    assert labelled_images(tmp_path, []) == {
        "cat": [str(tmp_path / "val/cat/1.png")],
        "dog": [str(tmp_path / "val/dog/2.png")],
    }
