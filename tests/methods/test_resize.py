"""`resize=input`."""

import copy

import onnx
import pytest
import torch
import torch.nn.functional as F
from networks import Residual, perceptron, settled
from running import TARGET, train

import paring
from paring.targets.onnx.runtime import Session


def test_a_resized_model_is_the_dense_one_on_smaller_images_and_stays_so(tmp_path):
    model, x = settled(Residual()), torch.randn(4, 3, 16, 12)
    expected = copy.deepcopy(model)(F.interpolate(x, (12, 9), mode="bilinear"))
    paring.resize_input(model, x, 0.75)
    assert model(x).equal(expected)
    scanner = paring.Scanner(model, [(x, expected.argmax(1))])
    torch.testing.assert_close(scanner.dense[0], expected, rtol=1e-4, atol=1e-5)
    paring.save(model, tmp_path / "model.ckpt")
    assert paring.load(tmp_path / "model.ckpt", Residual())(x).equal(expected)


def test_a_model_of_one_size_is_refused():
    with pytest.raises(paring.ParingError, match="usual output at 3 x 3"):
        paring.resize_input(perceptron(), torch.randn(4, 3, 4, 4), 0.75)


@pytest.mark.long
def test_the_file_takes_the_whole_image_and_a_later_run_keeps_the_resolution(tmp_path, tiny):
    words = "resize=input shrink=channels quant=qat distill=kd distill.features=1 trainer.max_epochs=2"
    first = train(tmp_path / "first", *tiny, *words.split())
    assert first["compressed"]["macs"] < 0.5 * 0.6 * first["dense"]["macs"] and first["exported"]["agreement"] == 1
    assert Session(tmp_path / "first" / "model.onnx").session.get_inputs()[0].shape[1:] == [3, 8, 8]
    again = train(tmp_path / "again", f"start={tmp_path / 'first'}", TARGET, "logger=none", "trainer.max_epochs=0")
    assert again["compressed"]["macs"] == first["compressed"]["macs"]
    assert "Resize" in {node.op_type for node in onnx.load(tmp_path / "again" / "model.onnx").graph.node}
