"""What holds for every task and every target. Both are discovered, so a new one cannot skip it."""

import functools
import html
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import cases
import pytest
from running import example_plugins, read_json, send, train

from paring.cli.main import main
from paring.plugins.registry import TARGETS, TASKS

QUICK = ["export.latency_seconds=0", "logger=none", "calibration.samples=8"]
EXAMPLES = {("ordinal", "cpu"): "own_task", ("classification", "torch_cpu"): "own_target"}
PAIRS = [(task, "cpu") for task in TASKS]
PAIRS += [("classification" if target.holds_graph else "causal_lm", name) for name, target in TARGETS.items()]
PAIRS += EXAMPLES
every_pair = pytest.mark.parametrize(("task", "target"), list(dict.fromkeys(PAIRS)))


@pytest.fixture(autouse=True)
def runtime_is_here(request):
    if "llamacpp" in request.node.name and not (shutil.which("llama-perplexity") or os.environ.get("CI")):
        pytest.skip("llama.cpp is not on the PATH")
    with example_plugins():
        yield


def case_of(task, target, root, **options):
    case = getattr(cases, task)(root, **options)
    case.words += [f"target={target}", *QUICK]
    if (task, target) in EXAMPLES:
        case.words += [f"plugins=[{EXAMPLES[task, target]}]", f"task={task}"]
    return case


def assert_holds(answer, wanted, tolerance):
    """`answer` has what `wanted` has. Numbers may differ by the tolerance."""
    if isinstance(wanted, dict):
        assert wanted or not answer
        for key, value in wanted.items():
            assert_holds(answer[key], value, tolerance)
    elif isinstance(wanted, list):
        for own, value in zip(answer, wanted, strict=True):
            assert_holds(own, value, tolerance)
    elif isinstance(wanted, str):
        assert answer[:8] == wanted[:8]  # a random language model's later words hang on the last bits
    else:
        assert answer == pytest.approx(wanted, abs=tolerance, rel=tolerance)


def unzipped(run):
    """Return a folder with only what `model.zip` holds."""
    shutil.unpack_archive(run / "model.zip", folder := run.with_name("sent"))
    names = {path.name for path in folder.iterdir()}
    assert names >= {"README.md", "predict.py", "requirements.txt"}
    assert not names & {"model.safetensors", "checkpoints", "summary.json", "report.html", ".paring-files.json"}
    return folder


def assert_answers(python, folder, case, target):
    printed = subprocess.check_output([python, folder / "predict.py", *case.inputs, "--json"], text=True)
    tolerance = 0.02 if TARGETS[target].products_only else 2e-3  # such a target computes in 16 bits
    assert_holds([json.loads(line) for line in printed.splitlines()], case.library(), tolerance)


@pytest.mark.parametrize(
    ("task", "target"),
    [
        *dict.fromkeys(PAIRS),
        *(pytest.param(task, "executorch", marks=pytest.mark.long) for task in ("segmentation", "detection")),
        *(pytest.param(task, "executorch", marks=pytest.mark.slow) for task in ("embedding", "token_classification")),
    ],
)
def test_the_script_answers_as_the_models_library_and_the_page_says_what_the_terminal_does(
    tmp_path, capsys, task, target
):
    case = case_of(task, target, tmp_path)
    train(tmp_path / "run", *case.words)
    assert_answers(sys.executable, unzipped(tmp_path / "run"), case, target)
    lines = capsys.readouterr().out.splitlines()
    assert any("model.zip" in line for line in lines[-3:]) or "Not worth shipping" in "".join(lines)
    heading = next(number for number, line in enumerate(lines) if re.search(r"Dense +Compressed +Exported", line))
    score_row = next(line for line in lines[heading + 1 :] if re.search(r"\d", line))
    dense, _, exported = re.findall(r" (-?\d[\d.e-]*%?)", score_row)[-3:]
    page = html.unescape(re.sub(r"(?s)<script.*?</script>", "", (tmp_path / "run" / "report.html").read_text()))
    cells = [cell.strip() for cell in re.findall(r"<td[^>]*>([^<]*)", page)]
    assert dense in cells and exported in cells


def compressing(task):
    """A recipe with something to resume. A language model is compressed block by block, and any other is trained."""
    if task == "causal_lm":
        return ["prune=obs"]
    return ["prune=magnitude", "trainer.max_steps=3", "checkpoint.every_steps=1"]


@every_pair
@pytest.mark.long
def test_shuffled_and_sorted_data_give_the_same_score(tmp_path, task, target):
    recipe = ["prune=magnitude", "trainer.max_epochs=0"]
    first, second = (
        train(root / "run", *case_of(task, target, root, shuffled=root.name == "shuffled").words, *recipe)
        for root in (tmp_path / "sorted", tmp_path / "shuffled")
    )
    assert first["identity"]["data"] != second["identity"]["data"]
    for stage in ("dense", "exported"):
        assert first[stage]["score"] == pytest.approx(second[stage]["score"], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(
    ("task", "target"),
    [
        pytest.param(*pair, marks=() if pair == ("classification", "cpu") else pytest.mark.long)
        for pair in dict.fromkeys(PAIRS)
    ],
)
def test_a_killed_run_resumes(tmp_path, monkeypatch, capsys, task, target):
    words = [*case_of(task, target, tmp_path).words, *compressing(task)]
    whole, saved, replace = train(tmp_path / "whole", *words), [], os.replace

    def replace_and_stop(source, destination):
        replace(source, destination)
        if "checkpoints" in str(destination) and str(destination).endswith((".ckpt", ".safetensors")):
            saved.append(destination)
            if len(saved) == 2:
                send(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_stop)
        assert main(["train", *words, f"hydra.run.dir={tmp_path / 'parts'}"]) == 143
    assert main(["train", *shlex.split(capsys.readouterr().out.rpartition("To go on: paring train ")[2])]) == 0
    parts = read_json(tmp_path / "parts" / "summary.json")
    for key in ("score", "divergence", "sparsity"):
        assert parts["exported"][key] == whole["exported"][key]


@every_pair
def test_data_of_a_wrong_form_is_refused(tmp_path, capsys, task, target):
    words = case_of(task, target, tmp_path, spoiled=True).words
    assert main(["train", *words, f"hydra.run.dir={tmp_path / 'run'}"]) == 1
    assert re.search("label|column|chat|mask|annotations|tag|classes", capsys.readouterr().err)
    assert not (tmp_path / "run" / "checkpoints").exists()


@pytest.fixture(scope="session")
def python_after(tmp_path_factory):
    @functools.cache
    def installed(line):
        subprocess.run([sys.executable, "-m", "venv", home := tmp_path_factory.mktemp("fresh")], check=True)
        subprocess.run([home / "bin" / "python", "-m", *shlex.split(line), "--quiet"], check=True)
        return home / "bin" / "python"

    return installed


@every_pair
@pytest.mark.slow
def test_the_script_runs_after_its_readmes_install_line_alone(tmp_path, python_after, task, target):
    case = case_of(task, target, tmp_path)
    train(tmp_path / "run", *case.words)
    (line,) = re.findall(r"pip install .*", (tmp_path / "run" / "README.md").read_text())
    sent = unzipped(tmp_path / "run")
    assert (sent / "requirements.txt").read_text().split() == shlex.split(line)[2:]
    assert_answers(python_after(line), sent, case, target)
