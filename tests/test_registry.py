import os
import shutil
import subprocess
import sys

from running import REPOSITORY

FOLDER = """
from paring.plugins.options import Options, option
from paring.plugins.registry import Method, register


class HalfOptions(Options):
    share: float = option(0.5)


register(Method("prune", "half", HalfOptions, f"{__name__}.callback.Half"))
"""


def test_a_new_folder_is_a_method_with_no_other_edit(tmp_path):
    for name in ("src", "conf", "sweeps"):
        shutil.copytree(REPOSITORY / name, tmp_path / name)
    (tmp_path / "src/paring/methods/half").mkdir()
    (tmp_path / "src/paring/methods/half/__init__.py").write_text(FOLDER)
    script = "import paring; from paring.cli.main import main; assert 'Half' in paring.__all__"
    script += "; main(['train', 'prune=half', '--cfg', 'job']); main(['train', 'prune=half', 'prune.share=x'])"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "src")}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert "share: 0.5" in done.stdout and "prune.share='x': should be a valid number" in done.stderr


def test_only_one_file_uses_hydras_internals_and_none_patches():
    texts = {path.name: path.read_text() for path in REPOSITORY.glob("src/**/*.py")}
    assert [name for name, text in texts.items() if "hydra._" in text or "hydra.grammar" in text] == [
        "hydra_internals.py"
    ]
    assert not [name for name, text in texts.items() if "unittest" in text]
