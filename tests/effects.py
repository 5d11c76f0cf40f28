"""What each option must leave in a run's checkpoints. A new option needs an entry here."""

from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

from paring.layers.checkpoints import write_checkpoint
from paring.pipeline import stages


@dataclass
class Trace:
    """A run's checkpoint before training, and at its end."""

    first: dict | None = None
    last: dict | None = None

    def dense(self, name):
        return self.last["paring"]["dense"]["state"][name]

    def start(self, name):
        return self.first["state_dict"][f"model.{name}"]

    def live(self, name):
        return self.last["state_dict"][f"model.{name}"]

    def final(self, name):
        return self.last["paring"]["evaluated"].get(name, self.live(name))

    def logged(self, key):
        return [row[key] for row in self.last["callbacks"]["Monitor"]["history"] if key in row]

    def setting(self, group):
        return self.last["paring"]["run"]["config"][group]


@contextmanager
def traced():
    trace = Trace()

    def write(checkpoint, path):
        write_checkpoint(checkpoint, path)
        trace.last = torch.load(path)
        trace.first = trace.first or trace.last

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "write_checkpoint", write)
        yield trace


CONV, NORM, RANGE = "block.conv2", "block.bn2", "block.conv1.activations.tensor"


def all_new(values, earlier):
    """Whatever the order or the number of the channels."""
    return not torch.isin(values[values != 0], earlier).any()


def zeros(run, at):
    return float((at(f"{CONV}.mask") == 0).float().mean())


def refitted(run):
    return (
        zeros(run, run.start) == 0.5 and torch.isin(run.start(f"{CONV}.weight"), run.dense(f"{CONV}.weight")).sum() < 99
    )


def moved(run, name):
    return not run.live(name).equal(run.start(name))


def on_its_grid(run):
    levels = run.final(f"{CONV}.weight").flatten(1) / run.final(f"{CONV}.weight_quantizer.log_step").exp()[:, None]
    return (levels - levels.round()).abs().max() < 1e-3 and levels.abs().max() > 30


def distilled(run):
    alpha = run.setting("distill")["alpha"]
    losses = zip(run.logged("train/loss"), run.logged("train/task_loss"), strict=True)
    return all(loss != own and loss > 1.0001 * (1 - alpha) * own for loss, own in losses)


def averaged(run):
    average = run.last["callbacks"]["EMA"]["average"][f"{NORM}.bias"]
    return run.final(f"{NORM}.bias").equal(average) and not average.equal(run.live(f"{NORM}.bias"))


def folded(run, exact=False):
    batches = run.live(f"{NORM}.num_batches_tracked") - run.start(f"{NORM}.num_batches_tracked")
    seen = run.last["global_step"] * run.setting("trainer")["accumulate_grad_batches"]
    return (
        run.live(f"{NORM}.frozen_flag")
        and 0 < batches < seen
        and run.last["paring"]["recipe"]["fold"]["exact"] == exact
    )


def reestimated_after_pruning(run):
    name = f"{NORM}.running_var"
    return run.setting("prune")["kind"] == "none" or all_new(run.start(name), run.dense(name))


def reestimated_at_the_end(run):
    name = f"{NORM}.running_var"
    average = run.last["callbacks"].get("EMA", {}).get("average", {}).get(name, run.live(name))
    return reestimated_after_pruning(run) and all_new(run.final(name), average)


EFFECTS = {
    "prune=asp": refitted,
    "prune=obs": refitted,
    "prune=srste": lambda run: zeros(run, run.live) == 0.5 and moved(run, f"{CONV}.mask"),
    "prune=magnitude": lambda run: 0.3 < zeros(run, run.start) < 0.8,
    "prune=gradual": lambda run: zeros(run, run.start) == 0 and zeros(run, run.live) > 0.7,
    "prune=sensitive": lambda run: abs(zeros(run, run.start) - float((~run.start("fc.mask")).float().mean())) > 0.05,
    "prune=channel": lambda run: run.start(f"{CONV}.weight").numel() < run.dense(f"{CONV}.weight").numel(),
    "quant=qat": lambda run: moved(run, f"{RANGE}.accum"),
    "quant=lsq": lambda run: (
        moved(run, "fc.weight_quantizer.log_step") and moved(run, "stem.0.activations.tensor.log_step")
    ),
    "quant=ptq": on_its_grid,
    "fold=auto": lambda run: run.setting("quant")["kind"] == "none" or folded(run),
    "fold=fast": folded,
    "fold=exact": lambda run: folded(run, exact=True),
    "bn=auto": reestimated_after_pruning,
    "bn=reestimate": reestimated_at_the_end,
    "ema=ema": averaged,
    "distill=kd": distilled,
}


def without_effect(run, groups):
    """The run's options that left nothing of what they must."""

    def shows(option):
        try:
            return EFFECTS[option](run)
        except KeyError as missing:
            assert missing.args != (option,), f"{option} has no entry in EFFECTS"
            return False

    kinds = {group: run.setting(group)["kind"] for group in groups}
    return [f"{group}={kind}" for group, kind in kinds.items() if kind != "none" and not shows(f"{group}={kind}")]
