"""The tutorial's commands run as they are written, with a smaller model, fewer images and less time."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
from running import REPOSITORY
from samples import write_class_folder

SMALLER = {
    "model.name=resnet18.a1_in1k": "model.name=test_resnet model.pretrained=false",
    "data.image_size=96": "data.image_size=32",
    "baseline.epochs=4": "baseline.epochs=1 calibration.samples=16",
    "search.minutes=20": "search.minutes=1 search.trials=1",
    "prune=asp quant=qat": "prune=asp quant=qat trainer.max_steps=2",
    "prune.sparsity=0.7,0.85 seed=0,1,2": "prune.sparsity=0.7 seed=0,1 data=folder data.root=flowers baseline.epochs=1",
}


@pytest.mark.long
def test_the_tutorials_commands_and_code_run(tmp_path):
    write_class_folder(tmp_path / "flowers", {"train": 12, "val": 6, "test": 6})
    shutil.copytree(tmp_path / "flowers" / "val", tmp_path / "more_photos")
    shutil.copy(next(path for path in (tmp_path / "more_photos").rglob("*") if path.is_file()), tmp_path / "new.jpg")
    text = (REPOSITORY / "docs" / "tutorial.md").read_text().replace("\\\n", " ")
    for written, smaller in SMALLER.items():
        assert written in text
        text = text.replace(written, smaller)

    commands = 0
    for language, block in re.findall(r"(?s)```(sh|python)\n(.*?)```", text):
        if language == "python" and block.startswith("# my_score.py"):
            (tmp_path / "my_score.py").write_text(block)
        elif language == "python":
            subprocess.run([sys.executable, "-c", block], cwd=tmp_path, check=True)
        else:
            for line in block.splitlines():
                if line.startswith("paring "):
                    subprocess.run([sys.executable, "-m", *shlex.split(line, comments=True)], cwd=tmp_path, check=True)
                    commands += 1
    assert commands == 5
    assert all((tmp_path / "outputs" / name).exists() for name in ("flowers/best/model.zip", "idea/ranking.tex"))
