"""The search for a language model. Its trials are runs in one shot, which score their own files on validation."""

import math
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from paring.errors import ParingError
from paring.records.searches import Trial, measured, passes
from paring.run.trials import RESULT
from paring.search.loop import Loop
from paring.search.recipes import Recipe
from paring.system.files import read_mapping
from paring.targets.llamacpp.programs import HOW_TO_GET
from paring.tasks.choice import build_task

_FIRST_SHARE = 0.65  # of the 8-bit file's size
_STEEPNESS = 8.0  # the divergence grows about as this power of the size falls
_AIM, _CLOSE_ENOUGH = 0.9, 1.02


class _Results:
    """Stands for the evaluator, and reads the figures that a trial has written."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.task = build_task({**settings, "kind": "causal_lm"}, ())

    def figures(self, path: Path, dense_ms: float | None) -> dict[str, float]:
        dense, found = (read_mapping(path.with_name(RESULT))[side] for side in ("dense", "exported"))
        found["times_smaller"] = dense["bytes"] / found["bytes"]
        if dense_ms is not None and "latency_ms" in found:
            found["speedup"] = dense["latency_ms"] / found["latency_ms"]
            found["latency_ms"] = dense_ms / found["speedup"]
        return dict(found)


class LanguageLoop(Loop):
    @cached_property
    def evaluator(self) -> Any:
        return _Results(self.config["task"])

    def _measure_dense(self, began: float) -> None:
        self.log.mark = time.time()
        dense = read_mapping(self.log.dense.path / RESULT)["dense"]
        if self.search["goal"] == "latency" and "latency_ms" not in dense:
            raise ParingError(f"nothing here can time this target, so set search.goal=size. {HOW_TO_GET}")
        self.search.setdefault("dense", dense | {"seconds": time.time() - began})

    def _reserve(self) -> float:
        return 3 * self.search["dense"]["seconds"]

    def _next_size(self) -> float | None:
        """Return the size at which the drop should just pass, from the nearest trials on each side of that."""
        trials = [trial for trial in measured(self.search) if "shrink" not in " ".join(trial["overrides"])]
        sizes = {ok: [t["validation"] for t in trials if passes(self.search, t) == ok] for ok in (True, False)}
        if not sizes[True]:
            return None
        good = min(sizes[True], key=lambda figures: figures["bytes"])
        bad = max((f for f in sizes[False] if f["bytes"] < good["bytes"]), key=lambda f: f["bytes"], default=None)
        refused = [
            t["recipe"]["size"] for t in self.search["trials"] if t["status"] == "failed" and t["recipe"]["size"]
        ]
        floor = max([*refused, 0 if bad is None else bad["bytes"]])
        if good["bytes"] < _CLOSE_ENOUGH**2 * floor:
            return None
        if len(trials) == 1:
            return max(_FIRST_SHARE * good["bytes"], math.sqrt(floor * good["bytes"]))
        # The divergence is far steadier than the drop, and the two go together.
        worst = max((trial["validation"] for trial in trials), key=lambda figures: figures["divergence"])
        wanted = _AIM * self.search["max_drop"] * worst["divergence"] / max(worst["judged_drop"], 1e-9)
        steepness = _STEEPNESS
        if bad is not None and bad["divergence"] > good["divergence"] > 0:
            steepness = math.log(bad["divergence"] / good["divergence"]) / math.log(good["bytes"] / bad["bytes"])
        size = good["bytes"] * max((max(good["divergence"], 1e-9) / max(wanted, 1e-9)) ** (1 / steepness), 0.75)
        return float(min(max(size, _CLOSE_ENOUGH * floor), good["bytes"] / _CLOSE_ENOUGH))

    def _next(self) -> Recipe | None:
        """For speed, go to a 4-bit type with fast kernels, and then remove blocks. Otherwise close in on a size."""
        last: Trial = self.search["trials"][-1]
        if not self.space.varies("quant") or "quant.format" in self.space.fixed:
            return None
        if self.search["goal"] == "latency" and passes(self.search, last) and not last["recipe"]["size"]:
            if last["recipe"]["format"] is None:
                return Recipe(format="iq4_nl")
            return (
                Recipe(format="iq4_nl", blocks=2 * last["recipe"]["blocks"] or 1)
                if "shrink" not in self.space.fixed
                else None
            )
        return (
            None
            if last["recipe"]["blocks"] or (size := self._next_size()) is None
            else Recipe(size=max(int(size), 1000))
        )

    def _explore(self) -> None:
        if not self.search["trials"]:
            self._add(Recipe(bits=8 if self.space.varies("quant") else None), "safe")
        self._run_open_trials()
        while len(trials := self.search["trials"]) < self.config["search"]["trials"] and (recipe := self._next()):
            if self.log.left - self._reserve() < max(trial.get("seconds", 0.0) for trial in trials):
                break
            self._add(recipe, "ladder")
            self._run_open_trials()
