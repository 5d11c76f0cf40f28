"""Every option in conf/ meets every other. A new one joins by having a file there, and its effect in tests/methods."""

import itertools

import numpy as np
import pytest
import torch
from effects import traced, without_effect
from networks import Residual
from running import (
    TARGET,
    assert_parity,
    assert_same_run,
    checkpoint_of,
    fullest_group,
    onnx_weights,
    signal_at,
    train,
    until_export,
)

import paring
from paring.cli.main import main
from paring.config.defaults import CONF
from paring.run import whole_model
from paring.targets.onnx.runtime import Session

pytestmark = pytest.mark.long

GROUPS = ("shrink", "prune", "quant", "fold", "ema", "distill", "bn")
APART = ("custom", "blocks")  # the network here has no block that could go, so test_blocks.py composes that one


def options(*groups):
    return [
        [f"{group}={path.stem}" for path in sorted((CONF / group).glob("[!_]*.yaml")) if path.stem not in APART]
        for group in groups
    ]


def every_choice(groups):
    return [choice for choice in itertools.product(*groups) if not {"shrink=channels", "prune=channel"} <= set(choice)]


def covering_every_pair(groups):
    candidates = {choice: set(itertools.combinations(choice, 2)) for choice in every_choice(groups)}
    uncovered, chosen = set().union(*candidates.values()), []
    while uncovered:
        chosen.append(max(candidates, key=lambda choice: len(candidates[choice] & uncovered)))
        uncovered -= candidates[chosen[-1]]
    return chosen


def check_promises(folder, summary):
    prune, quant = summary["config"]["prune"], summary["config"]["quant"]
    weights = onnx_weights(folder / "model.onnx")
    zeros = sum((weight == 0).sum() for weight in weights) / sum(weight.size for weight in weights)
    assert len(weights) == 5
    for cut in (part for part in (summary["config"]["shrink"], prune) if "macs" in part):
        assert summary["compressed"]["macs"] <= cut["macs"] * summary["dense"]["macs"]
        assert sum(weight.size for weight in weights) < 10_000
    if prune.get("sparsity") is not None:
        assert zeros == pytest.approx(prune["sparsity"], abs=0.015) and zeros > prune["sparsity"] - 1e-3
    elif "m" in prune:
        assert [fullest_group(weight, prune["m"]) for weight in weights[1:]] == [prune["n"]] * 4
    assert {weight.dtype.name for weight in weights} == {"float32" if quant["kind"] == "none" else "int32"}
    assert quant["kind"] == "none" or all(np.abs(weight).max() <= 127 for weight in weights)

    x = torch.randn(50, 3, 8, 8)
    with torch.no_grad():
        expected = paring.load(folder, Residual())(x)
    assert_parity(Session(folder / "model.onnx")(x), expected)
    assert summary["exported"]["agreement"] == 1 and summary["exported"]["accuracy"] > 0.95


def check_combination(tmp_path, monkeypatch, overrides, stop=10):
    overrides = [*overrides, "trainer.max_epochs=2"]
    if {"prune=init", "prune=rigl"} & set(overrides):  # they train from the start, so they get the baseline's training
        overrides += ["optim=adamw", "optim.lr=0.02", "trainer.max_epochs=12"]
    if {"prune=gradual", "prune=rigl"} & set(overrides):
        overrides.append("prune.mini_batch_pruning_frequency=2")
    with traced() as run:
        check_promises(tmp_path / "whole", train(tmp_path / "whole", *overrides))
    assert not without_effect(run, GROUPS)

    build = whole_model.build_methods
    monkeypatch.setattr(whole_model, "build_methods", lambda *args: build(*args)[::-1])
    with signal_at(stop):
        assert main(["train", *overrides, f"hydra.run.dir={tmp_path / 'parts'}"]) == 143
    assert checkpoint_of(tmp_path / "parts")["global_step"] == stop
    until_export(f"resume={tmp_path / 'parts'}", TARGET)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


PAIRS = covering_every_pair(options(*GROUPS))


@pytest.mark.parametrize("choice", PAIRS, ids=" ".join)
def test_pairs(tmp_path, monkeypatch, tiny, choice):
    """Stops in the first epoch, while masks move, and after the freeze, by turns."""
    check_combination(tmp_path, monkeypatch, [*tiny, *choice], stop=(3, 9, 13)[PAIRS.index(choice) % 3])


@pytest.mark.slow
@pytest.mark.parametrize("choice", every_choice(options("shrink", "prune", "quant", "fold", "ema")), ids=" ".join)
def test_all(tmp_path, monkeypatch, tiny, choice):
    check_combination(tmp_path, monkeypatch, [*tiny, *choice])


@pytest.mark.parametrize(
    ("choice", "stop"),
    [
        ("prune=gradual quant=qat ema=ema optim=adamw trainer.accumulate_grad_batches=3", 4),
        ("prune=srste quant=lsq trainer.precision=bf16-mixed trainer.gradient_clip_val=1", 7),
        ("prune=asp quant=qat fold=exact trainer.precision=bf16-mixed optim=adamw", 1),
        (
            "prune=magnitude prune.regrow=true prune.mini_batch_pruning_frequency=3 distill=kd distill.teacher=ema",
            5,
        ),
    ],
)
def test_optimizers_accumulation_and_precision(tmp_path, monkeypatch, tiny, choice, stop):
    check_combination(tmp_path, monkeypatch, [*tiny, *choice.split()], stop)


@pytest.mark.parametrize("option", [o for group in options(*GROUPS) for o in group if not o.endswith("=none")])
def test_an_option_that_is_switched_off_fails_its_check(tmp_path, monkeypatch, tiny, option):
    group, build = option.partition("=")[0], whole_model.build_methods
    monkeypatch.setattr(
        whole_model, "build_methods", lambda config, *rest: build(config.changed(**{group: {"kind": "none"}}), *rest)
    )
    with traced() as run:
        until_export(*tiny, "prune=magnitude", "quant=qat", option, "trainer.max_epochs=1", f"hydra.run.dir={tmp_path}")
    assert option in without_effect(run, [group])


def test_a_distillation_term_of_zero_fails_its_check(tmp_path, monkeypatch, tiny):
    monkeypatch.setattr("paring.methods.kd.callback.distillation_loss", lambda *_, **__: 0.0)
    with traced() as run:
        until_export(*tiny, "distill=kd", "trainer.max_epochs=1", f"hydra.run.dir={tmp_path}")
    assert without_effect(run, ["distill"])
