import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from running import config_of

from paring.callbacks.building import build_methods
from paring.cli.main import main
from paring.config import schema
from paring.config.checks import kinds_in, option_schema
from paring.config.code_keys import code_keys
from paring.config.defaults import CONF, ROOT, defaults_of
from paring.recipes.job_names import job_folder_name
from paring.reports.redaction import redact

RELEASED = Path(__file__).parents[1] / "fixtures" / "format1"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("prune=aspp", "prune=aspp|did you mean asp|magnitude"),
        ("prunee=asp", "prunee|did you mean prune"),
        ("prune=gradual prune.sparsty=0.5", "prune.sparsty|did you mean sparsity"),
        ("prune=asp +prune.typo=1", "prune.typo|mask_algo"),
        ("++trainer.max_epoch=1", "trainer.max_epoch|max_epochs"),
        ("prune=asp prune.sparsity=0.5", "prune=asp|magnitude"),
        ("prune=gradual prune.sparsity=90", "prune.sparsity=90|less than 1"),
        ("prune=gradual prune.sparsity=nan", "prune.sparsity"),
        ("prune=asp prune.mask_algo=best", "prune.mask_algo|mask_2d_greedy"),
        ("prune=asp prune.n=4", "prune.n=4|prune.m=4"),
        ("prune=asp prune.m=8 prune.mask_algo=mask_2d_best", "prune.m <= 4"),
        ("prune=asp prune.exclude=[1.10]", "quotes"),
        ("prune=magnitude prune.sparsity=0.5 prune.threshold=0.1", "prune.sparsity and prune.threshold"),
        ("prune=gradual prune.start_epoch=3", "prune.start_epoch|trainer.max_epochs"),
        ("prune=srste trainer.max_epochs=0", "srste|trainer.max_epochs"),
        ("quant=qat quant.weight_bits=1", "quant.weight_bits=1|2"),
        ("quant=qat quant.activation_quantize_type=channel_wise_abs_max", "moving_average_abs_max"),
        ("seed=true", "seed"),
        ("data=folder", "data.root"),
        ("data=folder data.root=nowhere", "nowhere|does not exist"),
        ("model=custom", "model._target_"),
        ("seed=0,1", "multirun"),
        ("prune=asp prune.exclude.x=a", "overrides"),
        ("prune asp", "KEY=VALUE"),
        ("prune=magnitude prune.ratios={fc:0.5,*:0.1,fc:0.9}", "prune.ratios|'fc' appears twice"),
        ("quant=qat quant.overrides={fc:{weight_bits:4,weight_bits:8}}", "'weight_bits' appears twice"),
        ("data.pad=100000", "data.pad|1024"),
        ("threads=100000", "threads|1024"),
        ("seed=" + "[" * 500 + "]" * 500, "seed|limit of 32"),
        ("seed=${threads} threads=${seed}", "Recursive interpolation"),
    ],
)
def test_a_mistake_stops_before_any_work_and_names_the_key(tmp_path, capsys, overrides, words):
    assert main(["train", *overrides.split(), f"hydra.run.dir={tmp_path / 'run'}"]) == 1
    message = capsys.readouterr().err
    assert all(word in message for word in words.split("|")), message
    assert not (tmp_path / "run").exists()


def test_help_and_mistakes_load_no_heavy_library():
    script = "import sys; from paring.cli.main import main; main(['train', 'seed=x'])"
    script += "; print({'torch', 'wandb'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_files_and_schemas_name_the_same_options():
    for group in schema.CHOICES:
        for kind in kinds_in(group):
            keys = {field.alias or name for name, field in option_schema(group, kind).model_fields.items()}
            assert keys == set(defaults_of(f"{group}/{kind}"))


@pytest.mark.parametrize("name", sorted(path.stem for path in (CONF / "experiment").glob("cifar10_*.yaml")))
def test_presets_need_only_data_and_weights_and_name_no_layer(name):
    config = config_of(f"experiment={name}", "data.root=.", "weights=w", "model=resnet56")
    named = [*config["prune"].get("exclude", []), *(config["quant"].get("overrides") or {})]
    assert build_methods(config) and set(named) <= {"@first", "@last"} and config["model"]["kind"] == "resnet56"


@pytest.mark.parametrize("path", sorted(ROOT.glob("sweeps/[!_]*.yaml")), ids=lambda path: path.stem)
@pytest.mark.long
def test_hydra_sweeps_compose(capsys, path):
    assert main(["train", f"sweeps={path.stem}", "--cfg", "hydra"]) == 0
    parameters = yaml.safe_load(capsys.readouterr().out)["hydra"]["sweeper"]["params"]
    jobs = list(itertools.product(*([f"{k}={v}" for v in values.split(",")] for k, values in parameters.items())))
    assert len({job_folder_name(job) for job in jobs}) == len(jobs) > 5
    assert all(build_methods(config_of(*job)) for job in jobs if "seed=0" in job)


@pytest.mark.parametrize("path", sorted(ROOT.glob("sweeps/wandb/*.yaml")), ids=lambda path: path.stem)
@pytest.mark.long
def test_wandb_sweeps_compose_with_the_arguments_of_an_agent(path):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    sweep = yaml.safe_load(path.read_text())
    assert sweep["command"][-1] == "${args_no_hyphens}" and (ROOT / sweep["program"]).exists()
    choices = {
        k: p.get("values") or [p[e] for e in ("value", "min", "max") if e in p] for k, p in sweep["parameters"].items()
    }
    for values in itertools.product(*(options[:1] if key == "seed" else options for key, options in choices.items())):
        assigned = dict(zip(choices, values, strict=True))
        config = config_of(
            *create_sweep_command_args({"args": {k: {"value": v} for k, v in assigned.items()}})["args_no_hyphens"]
        )
        for key, value in assigned.items():
            section, _, name = key.partition(".")
            assert (config[key] if key == "seed" else config[section][name or "kind"]) == value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_typed_files_read_alike(tmp_path, encoding):
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    texts = {
        "conf/experiment/mine.yaml": "# @package _global_\ndefaults: [override /prune: magnitude]\noptim: {lr: 1e-3}\n",
        "ratios é.yaml": "1.10: 5e-1\n'*': 0.25\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    config = config_of(
        "experiment=mine", f"prune.ratios={tmp_path / 'ratios é.yaml'}", config_dir=str(tmp_path / "conf")
    )
    assert config["optim"]["lr"] == 0.001 and config["prune"]["ratios"] == {"1.10": 0.5, "*": 0.25}


def test_a_repeated_key_in_a_map_is_refused(tmp_path):
    (tmp_path / "ratios.yaml").write_text("fc: 0.5\nfc: 0.9\n")
    with pytest.raises(ValueError, match="appears twice"):
        config_of("prune=magnitude", f"prune.ratios={tmp_path / 'ratios.yaml'}")


def test_credentials_are_redacted_and_settings_are_not(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "0123456789abcdef")
    secret = {
        "hf_token": "a",
        "url": "s3://me:pw@host/x?sig=abc",
        "note": "0123456789abcdef",
        "words": ["+data.password=b"],
    }
    assert redact(secret) == {
        "hf_token": "REDACTED",
        "url": "s3://REDACTED@host/x?sig=REDACTED",
        "note": "REDACTED",
        "words": ["+data.password=REDACTED"],
    }
    plain = {"class_token": False, "num_tokens": 4, "words": ["model.args={class_token:false}"]}
    assert redact(plain) == plain


def test_a_secret_anywhere_in_an_overrides_key_hides_the_whole_value():
    words = ["model.credentials.key=abc", "++model.password=two words"]
    assert redact(words) == ["model.credentials.key=REDACTED", "++model.password=REDACTED"]
    assert "abc" not in job_folder_name(words)


def test_max_steps_alone_sets_no_limit_on_epochs():
    assert config_of("trainer.max_steps=50")["trainer"]["max_epochs"] >= 50


def test_a_users_own_config_yaml_does_not_replace_the_main_one(tmp_path):
    (tmp_path / "config.yaml").write_text("other: project")
    with pytest.warns(UserWarning, match="--config-name"):
        assert config_of("quant=qat", config_dir=str(tmp_path))["quant"]["kind"] == "qat"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("model.safetensors", "train hydra.run.dir={}"),
        ("plan_bits.json", "train hydra.run.dir={}"),
        ("failure.txt", "train hydra.run.dir={}"),
        ("results.csv", f"report {RELEASED} -o {{}}"),
        ("sensitivity.csv", f"report {RELEASED} -o {{}}"),
        ("multirun.yaml", "train -m hydra.sweep.dir={}"),
        ("report.html", "train -m hydra.sweep.dir={}"),
    ],
)
def test_a_users_own_files_are_never_overwritten(tmp_path, capsys, name, words):
    (tmp_path / name).write_text("mine")
    assert main(words.replace("{}", str(tmp_path)).split()) == 1
    assert (tmp_path / name).read_text() == "mine" and str(tmp_path) in capsys.readouterr().err


def test_an_override_narrows_a_ready_sweep_and_export_settings_make_jobs(tmp_path, capsys):
    words = ["sweeps=sparsity", "seed=0", "prune.sparsity=7", "export.weight_storage=portable,int8", "experiment=null"]
    assert main(["train", *words, f"hydra.sweep.dir={tmp_path}"]) == 1
    assert "2 of 2 jobs failed" in capsys.readouterr().err and len(list(tmp_path.glob("*sparsity-7*"))) == 2


def repeating(first, line):
    """Nine values, each of which holds the one before it nine times."""
    return "# @package _global_\n" + first + "".join(line(level) for level in range(1, 10))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("optim: {lr: 0.1}", "# @package _global_"),
        ("defaults: [override /prune: asp]\nprune: {n: 1}", "# @package _global_"),
        (repeating("a0: &a0 [x]\n", lambda n: f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n"), "limit of 20,000 values"),
        (repeating("a0: x\n", lambda n: f"a{n}: " + f"${{a{n - 1}}}" * 9 + "\n"), "limit of 10,000 interpolations"),
        ("a: &a [*a]", "circular"),
        ("a: " + "[" * 3000 + "]" * 3000, "limit of 32"),
        ("# @package _global_\ndefaults: [mine]", "circular"),
        ("# @package _global_\nprune: {ratios: {0: 0.5, 0: 0.9}}", "appears twice"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_config_file_that_cannot_work_is_refused_with_its_cause(tmp_path, capsys, text, cause):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(text)
    assert main(["train", "-cd", str(tmp_path), "experiment=mine", f"hydra.run.dir={tmp_path / 'run'}"]) == 1
    assert cause in capsys.readouterr().err


def test_a_map_of_nested_aliases_is_refused(tmp_path):
    (tmp_path / "ratios.yaml").write_text(repeating("a0: &a0 [x]\n", lambda n: f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n"))
    with pytest.raises(ValueError, match="over the limit"):
        config_of("prune=magnitude", f"prune.ratios={tmp_path / 'ratios.yaml'}")


@pytest.mark.parametrize("name", ["2024_01", "1.10", "1e3", "010", "2024", "true"])
def test_a_folder_named_like_a_number_keeps_its_name(tmp_path, name):
    assert config_of("data=folder", f"data.root={name}")["data"]["root"].endswith(f"/{name}")
    if name not in ("1e3", "true"):
        (tmp_path / "data").mkdir()
        (tmp_path / "data" / "mine.yml").write_text(f"kind: folder\nroot: {name}")
        assert config_of("data=mine", config_dir=str(tmp_path))["data"]["root"].endswith(f"/{name}")


@pytest.mark.parametrize("twin", [0, {"_target_": 0}])
def test_a_key_that_reads_like_another_hides_no_code(twin):
    nested = {"a": {1: {"_target_": "collections.Counter"}, "1": twin}}
    for transforms in ([nested], {"t": nested}):
        assert list(code_keys({"data": {"transforms": transforms}}).values()) == [["collections.Counter"]]


def test_printing_a_config_reports_undecodable_data_without_a_traceback(tmp_path, monkeypatch, capsys):
    (tmp_path / "latin_data.py").write_text("def load():\n    return bytes([0xE9]).decode()\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["train", "data=custom", "data._target_=latin_data.load", "--cfg", "job"]) == 1
    assert "can't decode" in capsys.readouterr().err
