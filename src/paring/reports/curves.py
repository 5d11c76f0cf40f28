"""Grouping runs into curves, with the mean and spread over seeds."""

import json
import os
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paring.reports.labels import short_label
from paring.reports.results import Run, find_runs, result_row

_ALONG_A_CURVE = ("prune.sparsity", "prune.n", "prune.macs", "shrink.macs", "shrink.sparsity", "shrink.weights",
                  "shrink.latency", "resize.scale",
                  "prune.threshold", "prune.max_drop", "prune.acc_loss_threshold",
                  "quant.weight_bits", "quant.size_budget")  # fmt: skip
_METHODS = ("resize", "shrink", "prune", "quant")
_NO_PART = ("seed", "logger", "resume", "threads", "cache_dir", "checkpoint.every", "export.latency", "data.workers",
            "data.memory_mb", "cache_mb", "accept_changes", "trainer.enable_progress_bar",
            "trainer.log_every_n_steps", "search")  # fmt: skip
_MEANS = ("score", "dense_score", "sparsity", "bytes", "zipped_bytes", "latency_ms", "macs",
          "packed_bytes", "times_smaller", "speedup", "steps", "samples_seen", "method_seconds")  # fmt: skip


def _settings(run: Run) -> dict[str, str]:
    """The run's recipe, with `prune=asp` for a group's choice and `prune.n=2` for a value."""
    assert run.summary is not None
    flat: dict[str, str] = {}
    for section, values in run.summary.get("config", {"run": run.name}).items():
        for key, value in values.items() if isinstance(values, dict) else [("kind", values)]:
            flat[section if key == "kind" else f"{section}.{key}"] = (
                value if isinstance(value, str) else json.dumps(value)
            )
    flat |= {f"identity.{part}": digest[-6:] for part, digest in run.summary.get("identity", {}).items()}
    return {key: value for key, value in flat.items() if not key.startswith(_NO_PART)}


def _label(settings: dict[str, str], keys: Sequence[str]) -> str:
    """The methods first, and nothing that is switched off."""
    ordered = sorted(keys, key=lambda key: (key not in _METHODS, not key.startswith(_METHODS), key))
    said = [key for key in ordered if settings.get(key) not in (None, "null", "[]", "{}")]
    return " ".join(f"{key}={settings[key]}" for key in said if key not in _METHODS or settings[key] != "none")


def _means(rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    known = (key for key in _MEANS if all(row.get(key) is not None for row in rows))
    return {key: statistics.fmean(row[key] for row in rows) for key in known}


def _by_seed(runs: Sequence[Run]) -> list[dict[str, float]]:
    """Runs that repeat a seed count once, so that they neither weigh on the mean nor narrow the spread."""
    repeats: dict[object, list[dict[str, Any]]] = {}
    for run in runs:
        row = result_row(run)
        repeats.setdefault(run.name if row["seed"] is None else row["seed"], []).append(row)
    return [_means(rows) for rows in repeats.values()]


def _tell_apart(points: Sequence[dict[str, Any]]) -> None:
    """Points with one label get the settings in which they differ, or a number if those are many."""
    alike: dict[str, list[dict[str, Any]]] = {}
    for point in points:
        alike.setdefault(point["label"], []).append(point)
    for label, group in ((label, group) for label, group in alike.items() if len(group) > 1):
        words = [point["recipe"].split() for point in group]
        common = set(words[0]).intersection(*words)
        own = [[re.sub(r"^(\w+\.)+|^(prune|quant)=", "", w) for w in each if w not in common] for each in words]
        few = [" ".join(each[:2])[:32] for each in own]
        for number, (point, text) in enumerate(zip(group, few, strict=True), 1):
            point["label"] = f"{label} ({text if few.count(text) == 1 else f'{text} #{number}'.strip()})".removesuffix(
                " ()"
            )


def _varied(recipes: Sequence[dict[str, str]]) -> set[str]:
    """A key that differs only because the options differ in their defaults says nothing new."""
    by_option: dict[tuple[str, str | None], set[str]] = {}
    for settings in recipes:
        for key, value in settings.items():
            option = settings.get(key.partition(".")[0]) if "." in key and key not in _ALONG_A_CURVE else None
            by_option.setdefault((key, option), set()).add(value)
    return {key for (key, _), seen in by_option.items() if len(seen) > 1}


def aggregate(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """One point for each recipe: runs that differ in their seed alone. `curve` names the line it lies on.

    The `score` and its spread are also under the metric's own name.
    """
    finished = [(run, _settings(run)) for run in runs if run.is_scored]
    varied = _varied([settings for _, settings in finished])
    # Code, data and files are named only where nothing else tells two recipes apart.
    visible = {json.dumps({k: v for k, v in s.items() if not k.startswith("identity.")}) for _, s in finished}
    if len(visible) == len({json.dumps(settings) for _, settings in finished}):
        varied = {key for key in varied if not key.startswith("identity.")}
    varied.add("quant.size_budget")  # which turns `weight_bits` into a ceiling
    keys = [*varied.union(_METHODS)]

    groups: dict[str, list[tuple[Run, dict[str, str]]]] = {}
    for run, settings in finished:
        groups.setdefault(json.dumps(settings, sort_keys=True), []).append((run, settings))
    points = []
    for members in groups.values():
        rows, settings = _by_seed([run for run, _ in members]), members[0][1]
        scores, metric = [row["score"] for row in rows], members[0][0].metric.name
        means = _means(rows)
        spread = {"": means["score"], "_std": statistics.stdev(scores) if len(rows) > 1 else 0.0}
        spread |= {"_min": min(scores), "_max": max(scores)}
        points.append(
            {
                "recipe": _label(settings, keys) or "dense",
                "curve": _label(settings, [key for key in keys if key not in _ALONG_A_CURVE]) or "dense",
                "settings": {key: settings[key] for key in keys if _label(settings, [key])},
                "label": short_label((members[0][0].summary or {}).get("config", {})),
                "names": [run.name for run, _ in members],
                "runs": len(members),
                "seeds": len(rows),
                **means,
                **{name + suffix: value for name in (metric, "score") for suffix, value in spread.items()},
                f"dense_{metric}": means["dense_score"],
                "metric": metric,
            }
        )
    _tell_apart(points)
    return sorted(points, key=lambda point: (point["curve"], point["sparsity"], point["recipe"]))


def result_rows(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Return a row for each finished run, with a column for each key whose value is not the same in all."""
    runs, rows = [run for run in runs if run.summary is not None], []
    given = [
        dict(word.lstrip("+").partition("=")[::2] for word in (r.summary or {}).get("overrides", ())) for r in runs
    ]
    swept = {
        key
        for own in given
        for key in own
        if not key.startswith("hydra") and any(o.get(key) != own[key] for o in given)
    }
    swept |= _varied([_settings(run) for run in runs]) - {"run"}
    for run, own in zip(runs, given, strict=True):
        values = {key: _value_at((run.summary or {}).get("config", {}), key, own.get(key)) for key in sorted(swept)}
        rows.append(result_row(run) | {key: value for key, value in values.items() if not key.startswith("identity.")})
    return rows


def _value_at(config: Any, key: str, otherwise: Any) -> Any:
    for part in key.split("."):
        if not isinstance(config, dict) or part not in config:
            return otherwise
        config = config[part]
    config = config.get("kind", config) if isinstance(config, dict) else config
    return json.dumps(config) if isinstance(config, dict | list) else config


def load_runs(*folders: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Return the finished runs under these folders as the rows of `results.csv`, ready for `pandas.DataFrame`."""
    return result_rows(find_runs([Path(folder).expanduser() for folder in folders]))


def pareto_front(rows: Sequence[Mapping[str, Any]], cost: str) -> list[Mapping[str, Any]]:
    """The rows that no other beats in both accuracy and `cost`, from the cheapest up."""
    front: list[Mapping[str, Any]] = []
    for row in sorted(rows, key=lambda row: (row[cost], -row["accuracy"])):
        if not front or row["accuracy"] > front[-1]["accuracy"]:
            front.append(row)
    return front
