"""What each option must leave in a run's checkpoints. Each method states that as `EFFECTS` in tests/methods."""

import runpy
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch

from paring.layers.checkpoints import write_checkpoint
from paring.run import whole_model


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
        patch.setattr(whole_model, "write_checkpoint", write)
        yield trace


CONV, NORM, RANGE = "block.conv2", "block.bn2", "block.conv1.activations.tensor"


def all_new(values, earlier):
    """Whatever the order or the number of the channels."""
    return not torch.isin(values[values != 0], earlier).any()


def zeros(run, at):
    return float((at(f"{CONV}.mask") == 0).float().mean())


def sparse_and_untrained(run):
    """Among thousands of weights, one or two may equal a trained one by chance."""
    start = run.start(f"{CONV}.weight")
    return zeros(run, run.start) > 0.5 and torch.isin(start[start != 0], run.dense(f"{CONV}.weight")).sum() < 5


def refitted(run):
    return (
        zeros(run, run.start) == 0.5 and torch.isin(run.start(f"{CONV}.weight"), run.dense(f"{CONV}.weight")).sum() < 99
    )


def moved(run, name):
    return not run.live(name).equal(run.start(name))


@cache
def effects():
    files = Path(__file__).with_name("methods").glob("test_*.py")
    return {option: check for path in files for option, check in runpy.run_path(str(path)).get("EFFECTS", {}).items()}


def without_effect(run, groups):
    """The run's options that left nothing of what they must."""

    def shows(option):
        check = effects()[option]
        try:
            return check(run)
        except KeyError:  # a tensor or a state that the method would have added
            return False

    kinds = {group: run.setting(group)["kind"] for group in groups}
    return [f"{group}={kind}" for group, kind in kinds.items() if kind != "none" and not shows(f"{group}={kind}")]
