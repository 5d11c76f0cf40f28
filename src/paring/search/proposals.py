"""The next recipe to try.

The survey orders all recipes by damage, so finding the edge of the tolerance is a search along one line. Each trial
goes on from the best trained one that it can be cut from, so the edge moves outwards as the training adds up.
Once that edge is found, Optuna varies the learning rate and the mix of methods just beyond it.
"""

import math
from dataclasses import replace
from itertools import accumulate
from typing import Any

from paring.records.metrics import metric_in
from paring.records.searches import COSTS, Search, Trial, best_of, measured, passes
from paring.search.candidates import Candidate, candidates
from paring.search.recipes import SAMPLES, Recipe, Space, recipe_in
from paring.search.schedule import Clock

_GAIN, _JUMP, _AIM = 0.92, 2.0, 0.85
_AS_CHEAP = 1.05  # the costs are estimates, so among those this close to the cheapest the least damage wins
_ONLY_AIM = 0.5  # of the tolerance, for a trial that no other precedes or follows: its miss would leave no cut at all
_FIRST_DAMAGE, _MOST_DAMAGE = 0.085, 0.4  # for each point of tolerance, and for any
_FULL_LENGTH = 1400  # the steps that make up for that much
_SHALLOW = 0.06  # the damage up to which the survey's learning rate holds. It doubles for four times that
_RECOVERED = 8  # a short training divides the damage by about this
_LEARNING = 0.3  # the drop falls with this power of the steps
_KEPT = 0.7  # the worth of training that came before a cut
_WORTH_A_TRIAL = 0.6  # the most that a cut with no training may cost
_LEAST_LOST = 0.25  # points, since the survey's cut may score well by luck
_LEAST_SHARE = 0.125  # of the tolerance, for a trial that lost less: from a gain, more damage would predict more gain
_MIXES = 4


class Proposer:
    def __init__(self, search: Search, space: Space, methods: list[str], max_epochs: int, seed: int) -> None:
        self.search, self.space, self.methods, self.seed = search, space, methods, seed
        self.tried = [trial for trial in search["trials"] if trial.get("stopped") != "slow"]
        facts, safe = search["survey"], search["trials"][0]
        self.most, self.rate = max_epochs * facts["steps_per_epoch"], facts["lr"]
        bits = recipe_in(safe).bits
        self.point = metric_in(search).usual_tolerance(search["dense"].get("score", 1.0)) or 1.0
        """In the metric's own points, the loss that counts as one point of accuracy does."""
        self.rounding = {"drop": 0.0, "divergence": 0.0}
        """What every trial loses by its rounding alone. Only against the dense model's outputs does that show."""
        if facts.get("imitates") and passes(search, safe) and safe["validation"]["drop_low"] > 0:
            self.rounding = safe["validation"]
        if space.varies("quant") and "quant" not in space.fixed:
            slower = safe["status"] == "finished" and safe["validation"].get("speedup", 1.0) < 1
            if safe["status"] != "finished" or (slower and space.goal == "latency"):
                bits, facts, self.rounding = None, {**facts, "bits": []}, dict.fromkeys(self.rounding, 0.0)
            else:
                space.careful = not self.rounding["drop"] and (
                    safe["validation"]["drop_low"] > 0 or not passes(search, safe)
                )
        self.parents = [
            t for t in measured(search) if space.carries and t["origin"] != "safe" and not recipe_in(t).method
        ]
        self.bits, self.every = bits, candidates(facts, space.goal, bits)
        self.by_shape = {candidate.recipe.shape: candidate for candidate in self.every}
        self.clock = Clock(search, lambda trial: self.candidate_of(trial).effort)

    def candidate_of(self, trial: Trial) -> Candidate:
        return self.by_shape.get(recipe_in(trial).shape, self.every[-1])

    def _learned(self, recipe: Recipe) -> float:
        """Return what its own training and that of the trials before it are worth, in steps."""
        if not recipe.parent:
            return recipe.steps
        earlier = recipe_in(self.search["trials"][recipe.parent - 1])
        return recipe.steps + self._learned(earlier) * (1 if earlier.shape == recipe.shape else _KEPT)

    def _filled(self, candidate: Candidate, seconds: float, **changes: Any) -> Recipe | None:
        """Return the candidate with its length and its parent, or None if no one run leads to it."""
        steps = self.clock.steps(seconds, candidate.effort, self.most) if self.space.sets_length else 0
        epoch = self.search["survey"]["steps_per_epoch"]
        steps -= steps % epoch * (steps >= 3 * epoch)
        rate = self.rate * min(max(candidate.damage / _SHALLOW, 1), 4) ** 0.5
        recipe = replace(candidate.recipe, **{"steps": steps, "lr": rate, **changes})
        parents = [0] * recipe.can_follow(Recipe()) + [
            t["number"] for t in self.parents if recipe.can_follow(recipe_in(t))
        ]
        return max((replace(recipe, parent=parent) for parent in parents[::-1]), key=self._learned, default=None)

    def _best_cost(self) -> float:
        best = best_of(self.search)
        return self.candidate_of(best).cost if best is not None and passes(self.search, best) else math.inf

    def _expected_drop(self, candidate: Candidate, steps: float) -> float:
        """From the trials so far, the nearer and the longer the more. The drop grows as the root of the damage."""
        total = weights = 0.0
        floor = self.rounding["drop"]
        for trial in (t for t in self.search["trials"] if t["origin"] != "safe" and t["status"] != "running"):
            other, length = self.candidate_of(trial), self._learned(recipe_in(trial))
            hopeless = trial.get("stopped") == "hopeless"
            if other.damage > 0 and (trial["status"] == "finished" or hopeless):
                drop = 3 * self.search["max_drop"] + self.point if hopeless else trial["validation"]["judged_drop"]
                least = floor / 4 or _LEAST_SHARE * self.search["max_drop"]
                drop = math.sqrt(max(max(drop, 0) ** 2 - floor**2, least**2))
                weight = (length + 30) / (0.1 + math.log(candidate.cost / other.cost) ** 2)
                learned = ((length + 30) / (steps + 30)) ** _LEARNING
                total, weights = (
                    total + weight * drop * learned * (candidate.damage / other.damage) ** 0.5,
                    weights + weight,
                )
        if weights:
            return math.hypot(total / weights, floor) if floor else total / weights
        if floor:
            return floor * math.sqrt(1 + candidate.damage / max(_RECOVERED * self.rounding["divergence"], 1e-12))
        allowed = min(_FIRST_DAMAGE * max(self.search["max_drop"] / self.point, 0.25), _MOST_DAMAGE)
        allowed *= min((steps + 30) / _FULL_LENGTH, 1) ** (2 * _LEARNING) if self.space.sets_length else 1
        damage, lost = self.search["survey"].get("untrained", (1.0, 0.0))
        scored = lost / _RECOVERED * (candidate.damage / max(damage, 1e-12)) ** 1.5
        return float(max(self.search["max_drop"] * _AIM * candidate.damage / allowed, scored))

    def _is_beaten(self, candidate: Candidate, steps: float) -> bool:
        """Whether a recipe that does no more damage has missed with about as much training, or is under way."""
        for trial in (trial for trial in self.tried if trial["origin"] == "ladder"):
            other, long_enough = self.candidate_of(trial), self._learned(recipe_in(trial)) >= 0.75 * steps
            if other == candidate and (trial["status"] in ("running", "failed") or passes(self.search, trial)):
                return True
            missed = trial["status"] in ("finished", "stopped") and not passes(self.search, trial)
            if missed and long_enough and other.damage <= candidate.damage:
                return True
        return False

    def _untrained(self) -> Recipe | None:
        """Return the deepest cut of channels that should pass as it is, if it is worth the first trial."""
        facts = self.search["survey"]
        if len(self.search["trials"]) > 1 or "untrained" not in facts or not self.space.may_skip_training:
            return None
        damage, lost = facts["untrained"]
        lost = max(lost, _LEAST_LOST * self.point) * (SAMPLES / self.space.samples) ** 0.5
        for recipe, cost, harm, _ in self.every:
            plain = recipe == Recipe(channels=recipe.channels, bits=self.bits)
            if plain and cost <= _WORTH_A_TRIAL and lost * harm <= _AIM * self.search["max_drop"] * damage:
                return replace(recipe, lr=self.rate)
        return None

    def _on_the_ladder(self, seconds: float, *, last: bool) -> Recipe | None:
        best, tried = self._best_cost(), [self.candidate_of(trial).cost for trial in self.tried[1:]]
        floor = min(tried) / _JUMP if tried else 0.0
        open_candidates = [
            (candidate, recipe)
            for candidate in self.every
            if candidate.cost <= _GAIN * best
            and (recipe := self._filled(candidate, seconds))
            and not self._is_beaten(candidate, self._learned(recipe))
        ]
        drops = {recipe: self._expected_drop(candidate, self._learned(recipe)) for candidate, recipe in open_candidates}
        # A recipe is no step on the way if a cheaper one, even one too far off for now, should lose less.
        least = accumulate((drops[recipe] for _, recipe in open_candidates), min)
        open_candidates = [
            (candidate, recipe)
            for (candidate, recipe), drop in zip(open_candidates, least, strict=True)
            if candidate.cost >= floor and drops[recipe] == drop
        ]
        # Short trials read low, so a near miss is followed by a moderate step back, while there is time for another.
        near = [
            self.candidate_of(t).cost
            for t in measured(self.search)[1:]
            if t["validation"]["judged_drop"] < 3 * self.search["max_drop"]
        ]
        if near and not last:
            open_candidates = [
                entry for entry in open_candidates if entry[0].cost <= _JUMP * max(near)
            ] or open_candidates
        share = _ONLY_AIM if last and len(self.tried) == 1 else _AIM
        aim = share * self.search["max_drop"] + (1 - share) * self.rounding["drop"]
        cheapest = next((c.cost for c, recipe in open_candidates if drops[recipe] <= aim), math.inf)
        as_cheap = (recipe for c, recipe in open_candidates if c.cost <= _AS_CHEAP * cheapest)
        return min(as_cheap, key=drops.__getitem__, default=None)

    def _with_a_method(self, seconds: float) -> Recipe | None:
        waiting = [m for m in self.methods if m not in [trial["recipe"]["method"] for trial in self.tried]]
        if not waiting or (len(self.search["trials"]) < 2 and len(self.every) > 1):
            return None
        best = best_of(self.search)
        return self._filled(self.every[-1] if best is None else self.candidate_of(best), seconds, method=waiting[0])

    def _sampled(self, seconds: float) -> Recipe | None:
        import optuna

        best = self._best_cost()
        beyond = sorted(
            (c for c in self.every if c.cost <= _GAIN * best and self._filled(c, seconds)),
            key=lambda candidate: candidate.damage,
        )
        if not beyond or (self.space.sets_length and not self.clock.steps(seconds, beyond[0].effort, self.most)):
            return None
        shapes: dict[str, Any] = {
            "lr": optuna.distributions.FloatDistribution(self.rate / 4, self.rate * 4, log=True),
            "mix": optuna.distributions.IntDistribution(0, _MIXES - 1),
        }
        sampler = optuna.samplers.TPESampler(n_startup_trials=3, seed=(self.seed + len(self.search["trials"])) % 2**32)
        study, tolerance = optuna.create_study(sampler=sampler), max(self.search["max_drop"], 0.1 * self.point)
        for trial in (t for t in measured(self.search) if t["origin"] in ("ladder", "sampler")):
            figures, recipe = trial["validation"], recipe_in(trial)
            value = math.log(figures[COSTS[self.space.goal]]) + figures["judged_drop"] / tolerance
            chosen = {"lr": recipe.lr, "mix": recipe.mix}
            study.add_trial(optuna.trial.create_trial(params=chosen, distributions=shapes, value=value))
        asked = study.ask(shapes).params
        return self._filled(beyond[asked["mix"] % len(beyond)], seconds, **asked)

    def next(self, left: float) -> tuple[Recipe, str] | None:
        """With its origin. None if the seconds `left` are too few, or nothing is left to try."""
        if left < self.clock.overhead:
            return None
        seconds = self.clock.share(left)
        if recipe := self._with_a_method(seconds):
            return recipe, "method"
        if recipe := self._untrained() or self._on_the_ladder(seconds, last=seconds > 0.9 * left):
            return recipe, "ladder"
        return (recipe, "sampler") if (recipe := self._sampled(seconds)) else None
