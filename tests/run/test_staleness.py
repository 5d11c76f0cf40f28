"""No result is reused, or merged with another, after what made it has changed."""

import shutil
import sys

import pytest
from running import config_of, read_json, signal_at, train, until_export
from samples import Labelled

from paring.cli.main import main
from paring.data.loaders import LoaderData
from paring.recipes.job_names import job_folder_name
from paring.reports.curves import aggregate
from paring.reports.redaction import redact
from paring.reports.results import find_runs
from paring.run.storage.code_identity import code_of
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import differences

FILES = {
    "mine/__init__.py": "",
    "mine/net.py": """
import networks
from . import parts

class Net(networks.nn.Sequential):
    def __init__(self, **options):
        super().__init__(*networks.perceptron())

    def forward(self, x):
        return 1 * parts.scaled(super().forward(x))
""",
    "mine/parts.py": "def scaled(x):\n    import constants_of_mine\n    return x * constants_of_mine.GAIN\n",
    "constants_of_mine.py": "GAIN = 1\n",
    "labels.json": "{}",
}
EDITS = {"mine/net.py": ("1 *", "2 *"), "constants_of_mine.py": ("1", "2"), "labels.json": ("{}", '{"30": 1}')}
TARGETS = ["model._target_=mine.net.Net", "data._target_=samples.Labelled"]
JOB = ["model=custom", "data=custom", *TARGETS, "data.labels=labels.json", "baseline.epochs=1", "logger=none"]
JOB += ["export.latency_seconds=0", "cache_dir=cache"]


@pytest.fixture
def edit(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda name, *change: (tmp_path / name).write_text(FILES[name].replace(*(change or EDITS[name])))
    for name in ("mine", "mine.net", "mine.parts", "constants_of_mine"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.long
def test_an_edit_gives_a_new_baseline_and_stops_a_resume(tmp_path, edit, capsys, name):
    with signal_at(2):
        assert main(["train", *JOB, "prune=magnitude", "hydra.run.dir=stopped"]) == 143
    edit(name)
    for words in (["resume=stopped", *TARGETS], [*JOB, "prune=magnitude", "hydra.run.dir=stopped"]):
        assert main(["train", *words]) == 1
        assert (name if name.endswith(".py") else "labels or splits have changed") in capsys.readouterr().err
    until_export(*JOB, "hydra.run.dir=new")
    assert len(list(tmp_path.glob("cache/baseline-*"))) == 2
    if name.endswith(".py"):
        until_export("resume=stopped", *TARGETS, "accept_changes=true")


def test_a_comment_changes_no_identity(edit):
    before = code_of({"_target_": "mine.net.Net"})
    edit("mine/net.py", "import networks", "import networks  # the tests' own")
    assert code_of({"_target_": "mine.net.Net"}) == before
    assert {name for name in FILES if name.endswith(".py")} | {"networks.py"} == before.keys()


def test_a_label_that_no_first_epoch_sees_is_in_the_fingerprint(tmp_path):
    (tmp_path / "labels.json").write_text('{"32": 0}')
    plain, edited = (LoaderData(Labelled(drop_last=True, labels=path)) for path in (None, tmp_path / "labels.json"))
    assert plain.fingerprint != edited.fingerprint


@pytest.mark.long
def test_a_restarted_sweep_skips_only_what_is_unchanged_and_reports_keep_the_rest_apart(tmp_path, edit, capfd):
    sweep = ["train", "-m", *JOB, "hydra.sweep.dir=sweep"]
    assert [main(sweep), main(sweep)] == [0, 0] and capfd.readouterr().out.count("finished already") == 1
    edit("labels.json")
    assert main(sweep) == 1 and "labels or splits have changed" in capfd.readouterr().err
    train(tmp_path / "other", *JOB, "seed=1")
    assert [point["seeds"] for point in aggregate(find_runs([tmp_path]))] == [1, 1]
    edit("labels.json", "", "")
    edit("constants_of_mine.py")
    assert main(sweep) == 1 and "constants_of_mine.py: it has changed" in capfd.readouterr().err


@pytest.mark.long
def test_a_restarted_sweep_notices_changed_images(tmp_path, tiny, images, capfd):
    root = shutil.copytree(images, tmp_path / "images")
    sweep = ["train", "-m", *tiny, f"data.root={root}", f"hydra.sweep.dir={tmp_path / 'sweep'}"]
    assert main(sweep) == 0
    (root / "test" / "red" / "0.png").rename(root / "test" / "blue" / "moved.png")
    assert main(sweep) == 1 and "labels or splits have changed" in capfd.readouterr().err


@pytest.mark.parametrize("key", ["pool_token", "eos_token", "odd_token"])
@pytest.mark.long
def test_values_of_any_key_make_jobs_and_baselines_of_their_own(tmp_path, edit, capsys, key):
    assert len({job_folder_name([f"model.{key}={value}"]) for value in "ab"}) == 2
    for value in "ab":
        until_export(*JOB, f"model.{key}={value}", f"hydra.run.dir={value}")
    assert len(list(tmp_path.glob("cache/baseline-*"))) == 2
    assert read_json(tmp_path / "a" / "run.json")["config"]["model"][key] == "REDACTED"
    assert RunFolder(tmp_path / "a").record().config["model"][key] == ("REDACTED" if key == "odd_token" else "a")
    assert main(["train", "resume=a", *TARGETS, f"model.{key}=b"]) == 1 and f"model.{key}" in capsys.readouterr().err


def test_a_value_that_an_earlier_release_redacted_is_no_difference():
    config = config_of("model=custom", "model._target_=a.b", "model.eos_token=x")
    assert redact(config) == config and not differences(
        {**config, "model": {**config["model"], "eos_token": "REDACTED"}}, config
    )


def test_a_module_in_a_folder_that_the_code_adds_to_the_path_is_followed(tmp_path, edit):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "blocks_of_mine.py").touch()
    edit("mine/net.py", "import networks", "import sys; sys.path.append('lib'); import blocks_of_mine")
    assert "blocks_of_mine.py" in code_of({"_target_": "mine.net.Net"})
