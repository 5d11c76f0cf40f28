"""Starting a search: composing its config, settling its data, and finding which settings it may vary.

A search tries several recipes, which are choices of methods and settings. Each try is a "trial": a run of `paring
train`. The `typed` keys are those that the user has set, and the `fixed` ones are all that the search must not vary.
A `Request` holds the command line's words, of which the `key=value` ones are overrides. A `Record` holds the validated
config that they give.
"""

import shlex
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from paring import migrations
from paring.config.plugins import target_of, task_of, whole_model_cause
from paring.config.schema import Config
from paring.config.validation import require_files
from paring.config.words import key_of, path_override, without
from paring.errors import ParingError, not_among
from paring.plugins.registry import METHODS, TARGETS
from paring.recipes.composition import Request, compose, hydra_for, plain_values, record_of, typed_keys
from paring.recipes.jobs import jobs_at_once, share_of_cores
from paring.records.searches import NAME, read_search
from paring.reports.terminal import Bars, say
from paring.run.storage.commands import CALL_AGAIN
from paring.run.storage.folder import LOCK_SECONDS, locked
from paring.run.storage.records import Record
from paring.run.storage.sharing import redacted_overrides
from paring.search.recipes import Space, fixed_keys, users_methods
from paring.system.files import absolute_path


def _data_overrides(config: Config, path: Path, typed: Collection[str]) -> list[str]:
    """Return the `data.*` overrides that the search adds to the user's. A key in `typed` is never overridden.

    If the folder `path` holds a search already, they restore the data settings that it began with. A new search must
    validate on samples that its model has not seen, so for a model that was trained elsewhere they may take the
    validation samples from the test split.
    """
    if (path / NAME).is_file():
        stored = migrations.data_of_search(read_search(path / NAME)["record"]["config"]["data"])
        changed = {key: value for key, value in stored.items() if config.data.get(key, value) != value}
        # `lower` spells a boolean as an override does.
        return [f"data.{key}={str(value).lower()}" for key, value in changed.items() if f"data.{key}" not in typed]
    trained_elsewhere = config.weights is not None or (config.model.pretrained and config.model.head != "new")
    # `val_from` names the split from which a missing validation split is taken. Not every kind of data has the key.
    if "data.val_from" in typed or "val_from" not in config.data or not trained_elsewhere:
        return []
    from paring.models.heads import keeps_head  # these load torch
    from paring.tasks.choice import load_data

    data = load_data(config, Bars(enabled=config.trainer.enable_progress_bar))
    lacks_only_val = data.derived_splits == {"val"}  # a derived split is one that is set aside from another
    if not lacks_only_val:
        return []
    gets_new_head = config.weights is None and not keeps_head(config, data.classes)
    if gets_new_head:
        return []
    say("The model may have been trained on train, so half of the test split validates, and only the rest is tested.")
    return ["data.val_from=test"]


def _extra_methods(config: Config, fixed: set[str]) -> list[str]:
    """Return the methods that each get one trial besides those that the search chooses itself, as `group=kind`.

    They are the ones in `search.methods`, or by default the user's registered ones, unless their group is `fixed`.
    """
    listed = config.search.methods
    known = [f"{group}/{kind}" for group, kinds in METHODS.items() for kind in kinds]
    for name in listed or ():
        if name not in known:
            raise ParingError(not_among(f"search.methods: {name} is not a method", name, known))
    methods = users_methods() if listed is None else [name.replace("/", "=") for name in listed]
    if listed is None and TARGETS[config.target].products_only and config.search.goal == "latency":
        methods.insert(0, "prune=asp")  # 2:4 sparsity, for a GPU target whose kernels are matrix products
    return [method for method in methods if key_of(method) not in fixed]


def _require_searchable(config: Config) -> None:
    """Refuse a config that a search cannot work with."""
    cause = whole_model_cause(config)  # the setting that rules out compressing block by block, if any
    if task_of(config).by_blocks and cause:  # `by_blocks` marks a language model
        raise ParingError(f"a search compresses a language model in one shot, so it cannot take {cause}")
    if config.start is not None:
        raise ParingError("a search begins from a dense model, so it takes weights= but not start=")
    require_files(config)
    from paring.run.context import backend_for  # which loads torch

    limitation = backend_for(config).limitation()  # a sentence on what this machine cannot measure, if anything
    if limitation and config.search.goal == "latency":
        raise ParingError(f"search.goal=latency needs a target that runs here; set search.goal=size. {limitation}")
    if limitation:
        say(limitation)


def _request_for_trials(request: Request, record: Record) -> Request:
    """Turn the request for a search into the request for `paring train` to which each trial adds its recipe."""
    overrides = without(request.overrides, "hydra*", "search.*", "threads*")
    if record.config.search.goal == "size" and target_of(record.config).holds_graph:
        overrides.append("export.smallest=true")
    return replace(request, command="train", overrides=[*overrides, f"threads={record.threads}"])


def _command_to_go_on(request: Request, config: Config, path: Path) -> str:
    """Return the shell command, without credentials, that continues the search in the folder `path`."""
    overrides = redacted_overrides(without(request.overrides, "hydra.run.dir"), config)
    return shlex.join(["paring", "search", *request.flags, *overrides, path_override("hydra.run.dir", path)])


def run_search(request: Request, source: Any = None) -> Path:
    """Run a search, or continue the one in its folder, and return that folder.

    `paring.compress` passes a `source`: the `run.workload.Source` that supplies the caller's model and data. The
    trials then run in this process, one at a time. Without one, they run through Hydra's launcher.

    Any `data.*` overrides that the search needs are appended to `request.overrides`, so that the trials get them too.
    """
    with hydra_for(request) as hydra:
        composed = compose(hydra, request)
        HydraConfig.instance().set_config(composed)
        record = record_of(request, composed, composed.hydra)
        launcher_settings = composed.hydra.launcher
        _require_searchable(record.config)
        typed = typed_keys(request, request.overrides)
        path = absolute_path(composed.hydra.run.dir)

        if data_overrides := _data_overrides(record.config, path, typed):
            request.overrides += data_overrides
            composed = compose(hydra, request)
            record = record_of(request, composed, composed.hydra)

        config = record.config
        fixed = fixed_keys(plain_values(composed), typed)
        methods = _extra_methods(config, fixed)
        record.threads = config.threads or share_of_cores(launcher_settings)
        if source:
            parallel_trials = 1
            command = CALL_AGAIN.format(str(path))
        else:
            parallel_trials = config.search.parallel or jobs_at_once(launcher_settings)
            command = _command_to_go_on(request, config, path)

        from paring.search.launcher import Launcher  # these load torch
        from paring.search.loop import Loop
        from paring.search.trial_log import TrialLog

        with locked(path, f"Waiting for another process to leave {path}", LOCK_SECONDS):
            log = TrialLog(record, path, command)  # for a continued search, this restores `record.threads`
            train_request = _request_for_trials(request, record)
            launcher = Launcher(hydra, request, train_request, record.threads, path, parallel_trials, source)
            Loop(record, log, Space(config.search.goal, config, fixed), methods, launcher).run()
    return path
