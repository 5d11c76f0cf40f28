"""A user's own scores, rules, methods and Lightning parts, from files outside the package."""

import csv
import shutil
import subprocess
import sys

import onnx
import pytest
import torch
from networks import Residual
from running import (
    REPOSITORY,
    TARGET,
    assert_resumes,
    checkpoint_of,
    onnx_weights,
    read_json,
    signal_at,
    train,
    until_export,
)

import paring
from paring.cli.main import main
from paring.plugins.registry import METHODS, PLUGINS

CONV, OWN = "block.conv2", "lightning.pytorch.callbacks"


def whole(tmp_path, *words):
    until_export(*words, f"hydra.run.dir={tmp_path / 'whole'}")
    return paring.load(tmp_path / "whole", Residual())


def logged(folder, key):
    return [row[key] for row in checkpoint_of(folder)["callbacks"]["Monitor"]["history"] if key in row]


@pytest.mark.parametrize("method", ["magnitude", "gradual", "sensitive", "asp prune.permute=false", "srste"])
@pytest.mark.long
def test_a_score_decides_which_weights_stay(tmp_path, tiny, method):
    model = whole(tmp_path, *tiny, *f"prune={method}".split(), "prune.score=ideas.smallest", "trainer.max_steps=1")
    dense, kept = (
        checkpoint_of(tmp_path / "whole")["paring"]["dense"]["state"][f"{CONV}.weight"].abs(),
        model.block.conv2.mask,
    )
    assert dense[kept].mean() < 0.6 * dense[~kept].mean()


def test_input_rms_is_that_of_each_weights_own_input_channel():
    conv, x, seen = torch.nn.Conv2d(4, 6, 1, groups=2), torch.ones(2, 4, 3, 3) * torch.arange(1.0, 5)[:, None, None], []
    paring.prune_magnitude(
        torch.nn.Sequential(conv), 0.5, score=lambda w, input_rms: seen.append(input_rms) or w, batches=[x]
    )
    assert seen[0].flatten(1).tolist() == [[1, 2]] * 3 + [[3, 4]] * 3


@pytest.mark.parametrize(
    "words",
    [
        "prune=gradual prune.score=ideas.lottery prune.mini_batch_pruning_frequency=2",
        "prune=custom prune._target_=ideas.linear_ramp prune.sparsity=0.75 prune.mini_batch_pruning_frequency=2",
        "prune=custom prune._target_=ideas.stripes prune.period=4 quant=custom quant._target_=ideas.even_levels",
    ],
)
@pytest.mark.long
def test_an_idea_resumes_exactly(tmp_path, tiny, capsys, words):
    words = [*tiny, *words.split(), "trainer.max_epochs=2"]
    zeros = paring.describe_layers(whole(tmp_path, *words))
    assert sum(row["masked"] * row["weights"] for row in zeros) > 0.74 * sum(row["weights"] for row in zeros)
    assert (logged(tmp_path / "whole", "train/sparsity")[0] < 0.01) == ("ideas.stripes" not in " ".join(words))
    assert_resumes(tmp_path, words, 5, capsys)


@pytest.mark.long
def test_a_pattern_and_a_rounding_rule_reach_the_file_which_exports_again_without_them(tmp_path, tiny):
    words = (
        "prune=custom prune._target_=ideas.stripes quant=custom quant._target_=ideas.even_levels trainer.max_epochs=0"
    )
    assert train(tmp_path, *tiny, *words.split())["exported"]["sparsity"] > 0.3
    for weight in onnx_weights(tmp_path / "model.onnx"):
        assert not (weight % 2).any() and not weight.flatten()[1::2].any() and weight.any()
    assert main(["export", str(tmp_path), TARGET]) == 0


def test_an_observer_sets_the_ranges(tmp_path, tiny):
    layer = whole(tmp_path, *tiny, "quant=custom", "quant._target_=ideas.half_range", "quant.weight_bits=8").fc
    torch.testing.assert_close(127 * layer.weight_quantizer.scale(), layer.weight.detach().abs().amax(1) / 2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("prune=magnitude prune.score=ideas.absent", "prune.score=ideas.absent"),
        ("prune=magnitude prune.score=largest", "prune.score"),
        ("prune=asp prune.score=ideas.misshapen", "must give a tensor of"),
        ("prune=custom prune._target_=ideas.smallest", "True or False"),
        ("prune=custom prune._target_=ideas.stripes prune.perod=2", "perod"),
        ("quant=custom quant._target_=ideas.smallest", "`values`"),
        ("+callbacks.a._target_=torch.nn.ReLU", "callbacks.a"),
        ("+callbacks.a._target_=paring.ASP", "prune=custom"),
        ("optim=custom optim._target_=torch.optim.SGD optim.momentum=-1", "momentum"),
        ("scheduler._target_=torch.optim.lr_scheduler.StepLR", "step_size"),
        ("data.transforms=[{_target_:torchvision.transforms.v2.Grayscale}] prune=asp", "uint8 tensors of (3, 8, 8)"),
        ("plugins=absent", "plugins"),
        ("plugins=[./mine.py]", "not a module's name"),
        ("prune=magnitude prune.score=./mine.py:score", "is a path"),
        ("data.transforms=[{_target_:torchvision.transforms.ToTensor}] prune=asp", "uint8 tensors"),
        (f"prune=magnitude +callbacks.a={{_target_:{OWN}.EarlyStopping,monitor:val_loss}}", "val/loss"),
        (
            f"prune=magnitude +callbacks.a={{_target_:{OWN}.GradientAccumulationScheduler,scheduling:{{1:2}}}}",
            "one size",
        ),
        ("prune=magnitude +callbacks.a={_target_:ideas.Averaging}", "Averaging holds a float64"),
        ("shrink=channels prune=channel", "same method"),
        ("trainer.num_nodes=2", "torchrun or srun"),
    ],
)
def test_a_mistake_in_an_idea_is_named(tmp_path, tiny, capsys, words, cause):
    assert main(["train", *tiny, *words.split(), f"hydra.run.dir={tmp_path}"]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("words", ["plugins=[plugin] prune=shrinking", "prune=custom prune._target_=ideas.Shrinking"])
@pytest.mark.long
def test_a_method_of_ones_own_adds_to_the_loss_and_resumes(tmp_path, tiny, capsys, monkeypatch, words):
    monkeypatch.setitem(METHODS, "prune", dict(METHODS["prune"]))
    monkeypatch.setitem(PLUGINS, "prune", METHODS["prune"])
    words = [*tiny, *words.split(), "prune.strength=2", "trainer.max_epochs=1"]
    assert paring.compressed_share(whole(tmp_path, *words))["zeros"] == pytest.approx(0.25, abs=1e-3)
    head = checkpoint_of(tmp_path / "whole")["paring"]["dense"]["state"]["fc.weight"].abs().sum()
    extra = logged(tmp_path / "whole", "train/loss")[0] - logged(tmp_path / "whole", "train/task_loss")[0]
    assert extra == pytest.approx(2 * float(head), rel=0.05)
    assert_resumes(tmp_path, words, 3, capsys)
    assert main(["train", *words, "prune.strenth=1", f"hydra.run.dir={tmp_path / 'typo'}"]) == 1


@pytest.mark.parametrize(
    "word",
    [
        "prune.score=ideas.smallest",
        "+callbacks.a={_target_:ideas.Dice,size:0}",
        "data.transforms=[{_target_:torch.nn.Identity}]",
        "scheduler={_target_:torch.optim.lr_scheduler.ConstantLR}",
        "plugins=[ideas]",
    ],
)
@pytest.mark.long
def test_a_stored_run_never_names_the_code_to_import(tmp_path, tiny, capsys, monkeypatch, word):
    with signal_at(1):
        assert main(["train", *tiny, "prune=magnitude", word, f"hydra.run.dir={tmp_path}"]) == 143
    monkeypatch.delitem(sys.modules, "ideas", raising=False)
    key = word.lstrip("+").partition("=")[0]
    assert main(["train", f"resume={tmp_path}", TARGET, *["callbacks.a.size=0"] * (key == "callbacks.a")]) == 1
    assert f"add: {key}" in capsys.readouterr().err
    paring.load(tmp_path, Residual())
    assert "ideas" not in sys.modules


SCHEDULERS = {
    "StepLR scheduler.step_size=1 scheduler.gamma=0.5 scheduler.interval=epoch": [0.01, 0.005, 0.0025],
    "ReduceLROnPlateau scheduler.patience=0 scheduler.threshold=2": [0.01, 0.001, 0.0001],
    "LinearLR scheduler.start_factor=1 scheduler.end_factor=0": [0.01, 0.02 / 3, 0.01 / 3],
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.long
def test_lightnings_and_torchs_own_parts_act_and_resume_exactly(tmp_path, tiny, capsys, scheduler):
    words = "prune=magnitude trainer.log_every_n_steps=1 logger=csv optim=custom optim._target_=torch.optim.RMSprop"
    words += " optim.lr=0.01 optim.alpha=0.5 +callbacks.dice._target_=ideas.Dice +callbacks.dice.size=0.01"
    words += " +callbacks.rate._target_=lightning.pytorch.callbacks.LearningRateMonitor"
    words += " data.transforms=[{_target_:torchvision.transforms.v2.ColorJitter,brightness:0.5}] data.memory_mb=0"
    words = [*tiny, *f"{words} scheduler._target_=torch.optim.lr_scheduler.{scheduler}".split()]
    whole(tmp_path, *words)
    checkpoint = checkpoint_of(tmp_path / "whole")
    assert checkpoint["callbacks"]["Dice"]["alpha"] == 0.5 and checkpoint["callbacks"]["Dice"]["total"] > 5
    assert logged(tmp_path / "whole", "train/lr")[::7] == pytest.approx(SCHEDULERS[scheduler])
    rows = list(csv.DictReader((tmp_path / "whole/csv/version_0/metrics.csv").read_text().splitlines()))
    assert [float(row["train/loss"]) for row in rows if row["train/loss"]] == logged(tmp_path / "whole", "train/loss")
    assert "lr-RMSprop/pg1" in rows[0]
    assert_resumes(tmp_path, words, 7, capsys)


@pytest.mark.long
def test_transforms_change_training_images_and_the_baseline_only(tmp_path, tiny):
    from running import config_of

    from paring.reports.terminal import Bars
    from paring.tasks.choice import load_data

    flipped = "data.transforms=[{_target_:torchvision.transforms.v2.RandomVerticalFlip,p:1}]"
    plain, changed = (load_data(config_of(*tiny, *more), Bars(enabled=False)) for more in ([], [flipped]))
    assert next(changed.training(0, 0))[0].equal(next(plain.training(0, 0))[0].flip(2))
    assert next(changed.evaluation("val"))[0].equal(next(plain.evaluation("val"))[0])
    for name, more in (("a", []), ("b", [flipped])):
        until_export(
            *tiny,
            *more,
            "weights=null",
            "baseline.epochs=1",
            f"cache_dir={tmp_path}",
            f"hydra.run.dir={tmp_path / name}",
        )
    assert len(list(tmp_path.glob("baseline-*"))) == 2


@pytest.mark.long
def test_a_datamodule_of_dicts_with_a_dynamic_length_and_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    words = "model=custom model._target_=networks.Reader data=custom data._target_=samples.Keyed prune=asp quant=qat"
    words += " distill=kd logger=tensorboard baseline.lr=0.05 export.dynamic_axes={signal:{1:time},mask:{1:time}}"
    summary = train(tmp_path, *words.split(), "export.latency_seconds=0")
    assert (
        summary["exported"]["score"] > 0.9 and summary["exported"]["agreement"] == 1 and summary["dense"]["macs"] == 816
    )
    assert main(["export", str(tmp_path), "model._target_=networks.Reader"]) == 0
    for path in (tmp_path / "model.onnx", tmp_path / "export" / "model.onnx"):
        graph = onnx.load(path).graph
        assert [value.name for value in (*graph.input, *graph.output)] == ["signal", "mask", "features", "logits"]
        assert [d.dim_param for d in graph.input[1].type.tensor_type.shape.dim] == ["batch", "time"]
    events = EventAccumulator(str(tmp_path / "tensorboard" / "version_0")).Reload()
    assert events.Scalars("exported/accuracy")[0].value == pytest.approx(summary["exported"]["accuracy"])
    assert events.Scalars("train/loss")[-1].step == summary["steps"]


@pytest.mark.long
def test_the_wanda_example_as_written(tmp_path, tiny):
    """On the tests' small data and weights, so that it takes no baseline."""
    folder = shutil.copytree(REPOSITORY / "examples" / "wanda", tmp_path / "wanda")
    written = (folder / "experiment" / "wanda.yaml").read_text().partition("In this folder: ")[2].splitlines()[0]
    assert written in (REPOSITORY / "docs" / "extending.md").read_text()
    subprocess.run([sys.executable, "-m", *written.split(), *tiny, "prune.sparsity=0.5"], cwd=folder, check=True)
    runs = {read_json(p)["config"]["prune"]["score"]: p.parent for p in folder.glob("outputs/*/*/summary.json")}
    ours, wanda = (
        (onnx_weights(runs[name] / "model.onnx")[2] == 0).mean((1, 2, 3)) for name in ("magnitude", "wanda.score")
    )
    assert (
        set(wanda) == {0.5} != set(ours)
        and "prune.score=wanda.score" in next(folder.glob("outputs/*/report.html")).read_text()
    )


@pytest.mark.long
def test_code_beside_the_config_and_number_keys_go_on_with_the_printed_command(tmp_path, tiny, capsys, monkeypatch):
    monkeypatch.setitem(METHODS, "prune", dict(METHODS["prune"]))
    monkeypatch.setitem(PLUGINS, "prune", METHODS["prune"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "experiment").mkdir()
    (tmp_path / "beside.py").write_text((REPOSITORY / "tests" / "plugin.py").read_text().replace("shrinking", "near"))
    lines = [
        "# @package _global_",
        "defaults: [override /prune: near]",
        "plugins: [beside]",
        "export: {dynamic_axes: {input: {2: height}}}",
    ]
    (tmp_path / "experiment" / "near.yaml").write_text("\n".join(lines))
    words = ["-cd", str(tmp_path), "experiment=near", *tiny, "trainer.max_epochs=1"]
    whole(tmp_path, *words)
    assert_resumes(tmp_path, words, 3, capsys)


def test_what_a_callback_does_when_training_ends_ships(tmp_path, tiny):
    model = whole(tmp_path, *tiny, "trainer.max_steps=1", "+callbacks.a._target_=ideas.Zeroing")
    assert not model.fc.bias.any()


def test_input_rms_is_measured_for_a_layer_that_is_called_on_a_bare_vector():
    seen = []
    model = torch.nn.Sequential(torch.nn.Flatten(0), torch.nn.Linear(4, 2))
    x = torch.arange(1.0, 5)[None]
    paring.prune_magnitude(model, 0.5, score=lambda w, input_rms: seen.append(input_rms) or w, batches=[x])
    assert seen[0].flatten()[:4].tolist() == [1, 2, 3, 4]
