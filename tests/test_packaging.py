import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from running import REPOSITORY, read_json


@pytest.mark.parametrize(
    "source", [pytest.param("wheel", marks=pytest.mark.long), pytest.param("git", marks=pytest.mark.slow)]
)
def test_an_installed_copy_runs_the_main_job_elsewhere(tmp_path, source):
    """The new environment borrows this one's libraries, but not its editable Paring."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip, options = (
        [tmp_path / "env/bin/python", "-m", "pip", "-q"],
        ["--no-deps", "--no-build-isolation", "--no-index"],
    )
    target = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", *options, "-w", tmp_path, REPOSITORY], check=True)
        (target,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", *options, "--ignore-installed", target], check=True)
    for name in ("sweeps/sparsity.yaml", "data/images/fashion_mini/LICENSE"):
        assert (packages / "paring" / name).exists()

    words = ["prune=asp", "quant=qat", "baseline.epochs=1", "trainer.max_steps=5", "logger=none"]
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PARING_CACHE")}
    subprocess.run([tmp_path / "env/bin/paring", "train", *words], check=True, cwd=tmp_path, env=environment)
    assert read_json(next(tmp_path.glob("outputs/*/summary.json")))["exported"]["integer_layers"] == 6
    shutil.rmtree(tmp_path / "env")
