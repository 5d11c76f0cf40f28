"""`steps=[...]`: several runs in one command, each of which goes on from the one before it.

For example, `steps=["shrink=channels","quant=qat"]` removes channels in a first run, and quantizes its result in a
second. Each string in the list holds the overrides of one step. The command's other overrides apply to all steps.
"""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import yaml

from paring.config.plugins import task_of
from paring.config.words import Overrides, key_of, path_override, without
from paring.errors import ParingError
from paring.plugins.method import GROUPS
from paring.recipes.composition import Request, compose, folder_of, hydra_for, record_of
from paring.recipes.hydra_internals import Hydra
from paring.reports.terminal import say
from paring.run.launch import run_job
from paring.run.storage.commands import CALL_AGAIN
from paring.run.storage.records import Record
from paring.run.storage.sharing import redacted_overrides

# A step may set these keys, and any key below them. `GROUPS` are the compression methods' groups, such as "prune".
_PER_STEP_KEYS = (*GROUPS, "optim", "trainer", "calibration", "checkpoint", "data.tuning_batch_size")
_MOST_STEPS = 1000


def _steps_in(text: str) -> list[list[str]]:
    """Return the overrides of each step, from the value of `steps`."""
    try:
        # `BaseLoader` keeps every value as a string.
        steps = [shlex.split(step) for step in yaml.load(text, yaml.BaseLoader)] if text.startswith("[") else []
    except (yaml.YAMLError, ValueError, AttributeError):
        steps = []  # this is refused just below
    if not 0 < len(steps) <= _MOST_STEPS:
        raise ParingError(
            f'steps must be a list of up to {_MOST_STEPS:,} recipes, as in \'steps=["shrink=channels","quant=qat"]\''
        )
    for key in map(key_of, chain(*steps)):
        if not any(key == allowed or key.startswith(f"{allowed}.") for allowed in _PER_STEP_KEYS):
            raise ParingError(f"all steps share {key}, so set it outside steps")
    return steps


def step_record(hydra: Hydra, request: Request, steps: Sequence[Overrides], start: Path | None) -> Record:
    """Return the record, with the config and the overrides, of the run for the last of `steps`.

    `start` is the folder of the step before it, if there is one. The run then takes its weights from that folder.
    """
    added = [] if start is None else [path_override("start", start), "weights=null"]
    step_request = replace(request, overrides=[*request.overrides, *steps[-1], *added])
    composed = compose(hydra, step_request)
    # With `is_one_of_several_jobs`, a shared key that has no effect on this step is not refused.
    record = record_of(step_request, composed, composed.hydra, is_one_of_several_jobs=True)
    if len(steps) > 1:
        # Store the overrides that would repeat all these steps from the dense model, with private text redacted.
        shared = redacted_overrides(without(request.overrides, "hydra*"), record.config)
        recipes = [
            " ".join(shlex.quote(word) if " " in word else word for word in redacted_overrides(step)) for step in steps
        ]
        record.step = len(steps) - 1  # the number of runs before this one
        record.from_dense = [*shared, f"steps={json.dumps(recipes)}"]
    return record


def run_steps(request: Request) -> Path:
    """Run each step that has not finished, and return the run's folder.

    The last step runs in that folder, and the earlier ones in its `steps/`.
    """
    steps = _steps_in(request.typed["steps"].strip())
    request = replace(request, overrides=without(request.overrides, "steps"))
    with hydra_for(request) as hydra:
        run_folder = folder_of(compose(hydra, request))
        # Check every step now, so that a mistake in the last one is reported before the first one runs.
        for step in steps:
            if task_of(step_record(hydra, request, [step], start=None).config).by_blocks:  # a large language model
                raise ParingError("a language model's methods act in one run, so it takes no steps")
    folders = [*(run_folder / "steps" / str(number) for number in range(1, len(steps))), run_folder]
    previous = None
    for number, folder in enumerate(folders, 1):
        with hydra_for(request) as hydra:
            record = step_record(hydra, request, steps[:number], previous)
        say(f"Step {number} of {len(steps)}")
        try:
            run_job(record, folder, finished_ok=True, source=request.source)
        except BaseException:
            repeat_command = f"repeat the command with {path_override('hydra.run.dir', run_folder)}"
            # A request has a `source` if it came from `paring.compress` in Python, and not from the command line.
            say(f"To go on with all steps, {CALL_AGAIN.format(str(run_folder)) if request.source else repeat_command}")
            raise
        previous = folder
    if len(steps) > 1:
        say(f"To compare the steps: {shlex.join(['paring', 'report', str(run_folder), '-o', 'steps.html'])}")
    return run_folder
