"""Grouping runs into curves, with the mean and spread over seeds.

Runs that differ only in their seed share a recipe, and make one point. Points that differ only in how much they
compress, such as `prune.sparsity=0.5` and `prune.sparsity=0.9`, lie on one curve.
"""

import json
import os
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from paring.records.metrics import Metric
from paring.records.summaries import Figures
from paring.reports.labels import short_label
from paring.reports.results import Row, Rows, Run, find_runs, result_row

Item = TypeVar("Item")
Point = dict[str, Any]
"""A recipe's names and figures, as a chart or a table shows them."""
_Recipe = dict[str, str]
"""A run's settings, with `prune=asp` for a group's choice and `prune.n=2` for a value."""
AXES = {
    "sparsity": ("prune.sparsity", "prune.n", "prune.threshold", "prune.max_drop", "prune.acc_loss_threshold"),
    "macs": ("prune.macs", "shrink.macs", "shrink.sparsity", "shrink.weights", "shrink.latency", "shrink.count",
             "resize.scale"),
    "bits": ("quant.weight_bits",),
    "packed_bytes": ("quant.size_budget",),
}  # fmt: skip
"""Each quantity that can be a curve's x axis, and the config keys that set it."""
_AXIS_KEYS = set(chain(*AXES.values()))
_METHODS = ("resize", "shrink", "prune", "quant")
_NOT_IN_RECIPE = ("seed", "logger", "resume", "threads", "cache_dir", "checkpoint.every", "export.latency",
                  "data.workers", "data.memory_mb", "cache_mb", "accept_changes", "trainer.enable_progress_bar",
                  "trainer.log_every_n_steps", "search")  # fmt: skip
"""The beginnings of the config keys that are no part of a recipe."""
_AVERAGED_FIGURES = ("score", "dense_score", "sparsity", "bytes", "zipped_bytes", "latency_ms", "macs", "packed_bytes",
                     "times_smaller", "speedup", "steps", "samples_seen", "method_seconds")  # fmt: skip


def grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    """Return the items that have each value of `key`, in the order in which they came."""
    groups: dict[Any, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def means_of(rows: Rows, keys: Sequence[str]) -> Figures:
    """Return the mean of each of the keys that all rows have a value for."""
    known = [key for key in keys if all(row.get(key) is not None for row in rows)]
    return {key: statistics.fmean(row[key] for row in rows) for key in known}


def _recipe_of(run: Run) -> _Recipe:
    """Return the run's settings as text by their dotted keys, with short digests of its code, data and files."""
    flat = {}
    # A run that has no stored config is a recipe of its own, under its name.
    for section, values in run.summary.get("config", {"run": run.name}).items():
        if not isinstance(values, dict):
            values = {"kind": values}
        for key, value in values.items():
            name = section if key == "kind" else f"{section}.{key}"
            flat[name] = value if isinstance(value, str) else json.dumps(value)
    # The "identity" holds the digests. Their last six digits are enough to tell them apart.
    flat |= {f"identity.{part}": digest[-6:] for part, digest in run.summary.get("identity", {}).items()}
    return {key: value for key, value in flat.items() if not key.startswith(_NOT_IN_RECIPE)}


def _as_overrides(settings: _Recipe, keys: Iterable[str]) -> str:
    """Write the settings of `keys` as overrides: the methods first, and nothing that is switched off."""
    # False sorts first, so the order is: `prune` itself, then keys such as `prune.n`, and then all the others.
    ordered = sorted(keys, key=lambda key: (key not in _METHODS, not key.startswith(_METHODS), key))
    set_keys = [key for key in ordered if settings.get(key) not in (None, "null", "[]", "{}")]
    # "none" means off only for a method, as in `prune=none`. For any other key it is a value like the rest.
    return " ".join(f"{key}={settings[key]}" for key in set_keys if key not in _METHODS or settings[key] != "none")


def score_with_spread(point: Point, metric: Metric) -> str:
    """Format a point's score, with its standard deviation in points if it has several seeds."""
    score = metric.shown(point["score"])
    if point["seeds"] > 1:
        score += f" ± {metric.shown_points(metric.points * point['score_std'])}"
    return score


def _tell_apart(points: Sequence[Point]) -> None:
    """Extend the labels of points that all have the same one, so that they differ.

    Each gets the first two settings in which its recipe differs, and a number if those do not suffice.
    """
    recipes = [point["recipe"].split() for point in points]
    common = set(recipes[0]).intersection(*recipes)
    suffixes = []
    for words in recipes:
        # Shorten `prune.sparsity=0.5` to `sparsity=0.5`, and `prune=asp` to `asp`.
        distinctive = [re.sub(r"^(\w+\.)+|^(prune|quant)=", "", word) for word in words if word not in common]
        suffixes.append(" ".join(distinctive[:2])[:32])  # at most 32 characters
    for number, (point, suffix) in enumerate(zip(points, suffixes, strict=True), 1):
        if suffixes.count(suffix) > 1:
            suffix = f"{suffix} #{number}".strip()
        if suffix:
            point["label"] += f" ({suffix})"


def _varied_keys(recipes: Sequence[_Recipe]) -> set[str]:
    """Return the keys whose values differ between the recipes.

    A key such as `prune.score` is compared only between recipes with the same choice for its group, since two methods
    may simply have different defaults. The keys in `AXES` are compared between all recipes.
    """
    values_seen: dict[tuple[str, str | None], set[str]] = {}
    for settings in recipes:
        for key, value in settings.items():
            group_choice = settings.get(key.partition(".")[0]) if "." in key and key not in _AXIS_KEYS else None
            values_seen.setdefault((key, group_choice), set()).add(value)
    return {key for (key, _), seen in values_seen.items() if len(seen) > 1}


def _naming_keys(recipes: Sequence[_Recipe]) -> set[str]:
    """Return the keys by which these recipes are named."""
    keys = _varied_keys(recipes)
    # Code, data and files are named only where nothing else tells two recipes apart.
    distinct_without_digests = {
        tuple(item for item in settings.items() if not item[0].startswith("identity.")) for settings in recipes
    }
    distinct_with_digests = set(map(json.dumps, recipes))
    if len(distinct_without_digests) == len(distinct_with_digests):
        keys = {key for key in keys if not key.startswith("identity.")}
    # The size budget is always named. Under a budget, `weight_bits` is only a maximum, and would mislead by itself.
    return {*keys, *_METHODS, "quant.size_budget"}


def _point(runs: Sequence[Run], keys: set[str]) -> Point:
    """Return the point for the runs of one recipe, with their means over seeds. `keys` are those that name it."""
    settings = _recipe_of(runs[0])
    metric = runs[0].metric.name
    # Runs that repeat a seed count as their mean, so that they neither weigh on the mean nor narrow the spread.
    # A run that has recorded no seed is a group of its own, under its name.
    repeats = grouped(map(result_row, runs), lambda row: row["run"] if row["seed"] is None else row["seed"])
    rows = [means_of(same_seed, _AVERAGED_FIGURES) for same_seed in repeats.values()]
    means = means_of(rows, _AVERAGED_FIGURES)
    scores = [row["score"] for row in rows]
    score_statistics = {  # by the suffix of their keys in the point
        "": means["score"],
        "_std": statistics.stdev(scores) if len(rows) > 1 else 0.0,
        "_min": min(scores),
        "_max": max(scores),
    }
    return {
        "recipe": _as_overrides(settings, keys) or "dense",
        "curve": _as_overrides(settings, keys.difference(_AXIS_KEYS)) or "dense",
        "settings": {key: settings[key] for key in keys if _as_overrides(settings, [key])},  # none that is switched off
        "label": short_label(runs[0].config),
        "members": runs,
        "runs": len(runs),
        "seeds": len(rows),
        **means,
        **{name + suffix: value for name in (metric, "score") for suffix, value in score_statistics.items()},
        f"dense_{metric}": means["dense_score"],
        "metric": metric,
    }


def aggregate(runs: Sequence[Run]) -> list[Point]:
    """Return one point for each recipe, which sums up the scored runs that differ only in their seed.

    A point's `members` are those runs, and its `curve` names the line that it lies on. Its `score`, `score_std`,
    `score_min` and `score_max` are repeated under the metric's name, as in `accuracy_std`.
    """
    scored = [run for run in runs if run.is_scored]
    keys = _naming_keys(list(map(_recipe_of, scored)))
    recipes = grouped(scored, lambda run: frozenset(_recipe_of(run).items()))
    points = [_point(members, keys) for members in recipes.values()]
    for alike in grouped(points, itemgetter("label")).values():
        _tell_apart(alike)
    return sorted(points, key=itemgetter("curve", "sparsity", "recipe"))


def _typed_values(run: Run) -> dict[str, str]:
    """Return the value of each key that the run's command line sets."""
    parts = (word.lstrip("+").partition("=") for word in run.summary.get("overrides", ()))
    return {key: value for key, _, value in parts if not key.startswith("hydra")}


def result_rows(runs: Sequence[Run]) -> list[Row]:
    """Return a row for each finished run, with a column for each key whose value is not the same in all."""
    runs = [run for run in runs if run.summary]
    overrides = list(map(_typed_values, runs))
    # A key is swept if one run's command line sets it, and another's does not set it to the same value.
    swept = {key for typed in overrides for key in typed if any(other.get(key) != typed[key] for other in overrides)}
    swept |= _varied_keys(list(map(_recipe_of, runs))) - {"run"}  # "run" only stands in for a missing config
    columns = sorted(key for key in swept if not key.startswith("identity."))
    return [
        result_row(run) | {key: _value_at(run.config, key, typed.get(key)) for key in columns}
        for run, typed in zip(runs, overrides, strict=True)
    ]


def _value_at(config: Any, key: str, otherwise: Any) -> Any:
    """Return the config's value at a dotted key as a table's cell, or `otherwise`. A group stands for its `kind`."""
    for part in key.split("."):
        if not isinstance(config, dict) or part not in config:
            return otherwise
        config = config[part]
    if isinstance(config, dict):
        config = config.get("kind", config)
    return json.dumps(config) if isinstance(config, dict | list) else config


def load_runs(*folders: str | os.PathLike[str]) -> list[Row]:
    """Return the finished runs under these folders as the rows of `results.csv`, ready for `pandas.DataFrame`."""
    return result_rows(find_runs([Path(folder).expanduser() for folder in folders]))
