"""`examples/browser.html` in Chromium, against `paring predict`."""

import json
import os
import re
import shutil
from pathlib import Path
from urllib.parse import urlparse

import pytest
from running import REPOSITORY, train

from paring.cli.main import main


@pytest.fixture(scope="module")
def runtime():
    if "ONNXRUNTIME_WEB" not in os.environ and not os.environ.get("CI"):
        pytest.skip("needs the folder of the npm package onnxruntime-web in ONNXRUNTIME_WEB")
    return Path(os.environ["ONNXRUNTIME_WEB"])


@pytest.mark.long
@pytest.mark.parametrize("channels", [1, 3])
def test_the_page_answers_as_the_run_does(tmp_path, capsys, browser, runtime, images, channels):
    words = ["model=custom", "model._target_=networks.Residual", "data=folder", f"data.root={images}", "logger=none"]
    words += [f"data.channels={channels}", "data.image_size=8", "baseline.epochs=6", "data.batch_size=16"]
    train(run := tmp_path / "run", *words, "prune=magnitude", "quant=ptq", "export.latency_seconds=0")
    site = tmp_path / "site"
    (site / "node_modules").mkdir(parents=True)
    (site / "node_modules" / "onnxruntime-web").symlink_to(runtime)
    shutil.copy(REPOSITORY / "examples" / "browser.html", site)
    shutil.copy(run / "summary.json", site)
    pictures = [min(folder.iterdir()) for folder in sorted((images / "test").iterdir())]
    capsys.readouterr()
    assert main(["predict", str(run), *map(str, pictures), "--json"]) == 0
    expected = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len({round(answer["probability"], 2) for answer in expected}) > 1

    for name in ("model.onnx", "model.packed.onnx"):
        shutil.copy(run / name, site / "model.onnx")
        for picture, answer in zip(pictures, expected, strict=True):
            page = browser.new_page()
            page.route("**/*", lambda route: route.fulfill(path=site / urlparse(route.request.url).path[1:]))
            page.goto("http://localhost/browser.html")
            page.wait_for_selector("input:enabled")
            page.set_input_files("input", picture)
            shown = page.wait_for_selector("output:has-text('%')").text_content()
            label, percent = re.fullmatch(r"(.*) \((.*)%\)", shown).groups()
            assert label == answer["label"]
            assert float(percent) / 100 == pytest.approx(answer["probability"], abs=0.01)
            page.close()
