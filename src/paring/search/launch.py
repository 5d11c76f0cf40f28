"""Starting a search: its config, its data, and what the user has left to it."""

import shlex
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from paring import migrations
from paring.config.plugins import needs_whole_model, target_of, task_of
from paring.config.validation import require_files
from paring.config.words import key_of, path_override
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


def _data_overrides(record: Record, path: Path, typed: Collection[str]) -> list[str]:
    """Return the overrides that keep a search's data right.

    A search goes on with the data that it began with. A new one validates on samples that its model has not seen.
    """
    config = record.config
    if (path / NAME).is_file():
        stored = migrations.data_of_search(read_search(path / NAME)["record"]["config"]["data"])
        changed = {key: value for key, value in stored.items() if config.data.get(key, value) != value}
        return [f"data.{key}={str(value).lower()}" for key, value in changed.items() if f"data.{key}" not in typed]
    trained_elsewhere = config.weights is not None or (config.model.pretrained and config.model.head != "new")
    if "data.val_from" in typed or "val_from" not in config.data or not trained_elsewhere:
        return []
    from paring.models.heads import keeps_head
    from paring.tasks.choice import load_data

    data = load_data(config, Bars(enabled=config.trainer.enable_progress_bar))
    if data.derived_splits != {"val"} or (config.weights is None and not keeps_head(config, data.classes)):
        return []
    say("The model may have been trained on train, so half of the test split validates, and only the rest is tested.")
    return ["data.val_from=test"]


def _methods(record: Record, fixed: set[str]) -> list[str]:
    """Return the methods that get a turn beside the search's own, each as `group=kind`."""
    listed = record.config.search.methods
    known = [f"{group}/{kind}" for group, kinds in METHODS.items() for kind in kinds]
    for name in listed or ():
        if name not in known:
            raise ParingError(not_among(f"search.methods: {name} is not a method", name, known))
    methods = users_methods() if listed is None else [name.replace("/", "=") for name in listed]
    if listed is None and TARGETS[record.config.target].products_only and record.config.search.goal == "latency":
        methods.insert(0, "prune=asp")
    return [method for method in methods if key_of(method) not in fixed]


def _require_searchable(record: Record) -> None:
    config = record.config
    cause = needs_whole_model(config)
    if task_of(config).by_blocks and cause:
        raise ParingError(f"a search compresses a language model in one shot, so it cannot take {cause}")
    if config.start is not None:
        raise ParingError("a search begins from a dense model, so it takes weights= but not start=")
    require_files(config)
    from paring.run.context import backend_for  # which loads torch

    limitation = backend_for(config).limitation()
    if limitation and config.search.goal == "latency":
        raise ParingError(f"search.goal=latency needs a target that runs here; set search.goal=size. {limitation}")
    if limitation:
        say(limitation)


def run_search(request: Request, source: Any = None) -> Path:
    """Run a search, and return its folder. With the `source` of a workload, its trials run in this process."""
    words = request.overrides
    with hydra_for(request) as hydra:
        composed = compose(hydra, request)
        HydraConfig.instance().set_config(composed)
        record, launcher = record_of(request, composed, composed.hydra), composed.hydra.launcher
        _require_searchable(record)
        chosen, path = typed_keys(request, words), Path(composed.hydra.run.dir).expanduser().absolute()
        if added := _data_overrides(record, path, chosen):
            words += added  # which the request holds too
            composed = compose(hydra, request)
            record = record_of(request, composed, composed.hydra)
        fixed = fixed_keys(plain_values(composed), chosen)
        methods = _methods(record, fixed)
        record.threads = record.config.threads or share_of_cores(launcher)
        base = [word for word in words if not key_of(word).startswith(("hydra", "search.", "threads"))]
        if record.config.search.goal == "size" and not target_of(record.config).weights_only:
            base.append("export.smallest=true")
        each = replace(request, command="train", overrides=[*base, f"threads={record.threads}"])
        shown = redacted_overrides([word for word in words if key_of(word) != "hydra.run.dir"], record.config)
        command = shlex.join(["paring", "search", *request.flags, *shown, path_override("hydra.run.dir", path)])
        command = CALL_AGAIN.format(str(path)) if source else command
        slots = 1 if source else record.config.search.parallel or jobs_at_once(launcher)

        from paring.search.launcher import Launcher  # these load torch
        from paring.search.loop import Loop
        from paring.search.trial_log import TrialLog

        with locked(path, f"Waiting for another process to leave {path}", LOCK_SECONDS):
            space = Space(record.config.search.goal, record.config, fixed)
            log = TrialLog(record, path, command)
            Loop(record, log, space, methods, Launcher(hydra, request, each, record.threads, path, slots, source)).run()
    return path
