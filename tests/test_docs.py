"""The manual's commands compose to valid configs, its calls fit their functions, and its whole examples run."""

import ast
import inspect
import re
import shlex
import subprocess
import sys

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from running import REPOSITORY, example_plugins

import paring
from paring.recipes.composition import Request, config_for

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
NOT_ONE_CONFIG = ("experiment=wanda", "prune=slim", "steps=[")  # two need a reader's own files, and one is several runs


def blocks(language):
    """Yield each page's name with each of its blocks of code. The API reference shows signatures, and no calls."""
    for page in PAGES:
        if page.name != "api.md":
            for block in re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text()):
                yield page.name, block


def commands():
    for page, block in blocks("sh"):
        for line in block.replace("\\\n", " ").splitlines():
            found = re.search(r"(?:python train\.py|paring (train|search|sensitivity))( .*|$)", line)
            if found and not any(word in line for word in NOT_ONE_CONFIG):
                yield pytest.param(found[1] or "train", shlex.split(found[2], comments=True), id=page)


def first_job(words):
    """Return the overrides of a multirun's first job."""
    overrides = OverridesParser.create().parse_overrides([word for word in words if not word.startswith("-")])
    return [
        f"{one.get_key_element()}={next(one.sweep_string_iterator())}" if one.is_sweep_override() else one.input_line
        for one in overrides
    ]


@pytest.mark.long
@pytest.mark.parametrize(("command", "words"), list(commands()))
def test_a_command_composes(command, words):
    with example_plugins():
        assert config_for(Request(command, first_job(words))).model.kind


@pytest.mark.parametrize(
    "block", [pytest.param(block, id=page) for page, block in blocks("python") if "paring." in block]
)
def test_the_calls_fit_their_functions(block):
    calls = [node for node in ast.walk(ast.parse(block)) if isinstance(node, ast.Call)]
    for call in calls:
        if re.fullmatch(r"paring\.\w+", ast.unparse(call.func)):
            keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
            signature = inspect.signature(getattr(paring, call.func.attr))
            assert signature.bind_partial(*call.args, **keywords)  # it raises if an argument does not fit


@pytest.mark.long
@pytest.mark.parametrize("name", ["compress.md", "library.md"])
def test_a_pages_first_example_runs(tmp_path, name):
    block = next(block for page, block in blocks("python") if page == name)
    subprocess.run([sys.executable, "-c", block], cwd=tmp_path, check=True)
    assert list(tmp_path.rglob("*.onnx"))


@pytest.mark.long
def test_the_ideas_of_the_page_on_extending_run(tmp_path, tiny):
    ideas = [block for page, block in blocks("python") if page == "extending.md" and "Tensor" not in block]
    (tmp_path / "ideas.py").write_text("import torch\n" + "\n".join(ideas))
    lines = re.findall(r"(?m)^paring train .*\bideas\b.*", (REPOSITORY / "docs" / "extending.md").read_text())
    assert len(lines) == 4
    for line in lines:
        subprocess.run([sys.executable, "-m", *line.split(), *tiny, "trainer.max_steps=2"], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("outputs/*/summary.json"))) == 4
