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
from paring.records.searches import COSTS, Search, Trial, answer_of, best_of, measured, passes
from paring.search.candidates import Candidate, candidates
from paring.search.recipes import SAMPLES, Recipe, Space, recipe_in
from paring.search.schedule import Clock

# Which recipe is worth a trial
_MOST_COST_OF_BEST = 0.92  # a smaller gain over the best answer is hardly more than the noise of its timing
_LONGEST_JUMP = 2.0  # in cost, from the trials so far, beyond which their results predict little
_AS_CHEAP = 1.05  # the costs are estimates, so among those this close to the cheapest the least damage wins
_MOST_COST_UNTRAINED = 0.6  # a shallower cut without training is not worth the time of a trial
_SAMPLED_MIXES = 4  # the least harmful recipes beyond the edge, among which the sampler chooses
_NEAR_MISS = 3  # tolerances, within which a trial tells where the edge is

# What share of the tolerance a trial aims at
_USUAL_AIM = 0.85  # the prediction is rough, and only a trial that passes can be the answer
_AIM_OF_ONLY_TRIAL = 0.5  # with no trial before or after it, a miss would leave no cut at all

# The drop to expect before any cut has been trained
_DAMAGE_FOR_A_POINT = 0.085  # that a full training makes up for, for each point of tolerance
_MOST_DAMAGE = 0.4  # that it makes up for, however wide the tolerance is
_FULL_TRAINING_STEPS = 1400  # the length of such a training
_RECOVERY = 8  # a short training divides the damage by about this
_LEAST_UNTRAINED_DROP = 0.25  # points, since the survey's cut may score well by luck

# How the drop follows from the trials so far
_LEARNING_POWER = 0.3  # the drop falls with this power of the steps
_HEAD_START_STEPS = 30  # added to each length, so that an untrained trial has a finite weight
_WORTH_BEFORE_A_CUT = 0.7  # of a step, since a later cut removes part of what it has taught
_LEAST_DROP_SHARE = 0.125  # of the tolerance; from a trial that gained, more damage would predict more gain

# The learning rate
_SHALLOW_DAMAGE = 0.06  # up to which the survey's rate holds. A deeper cut has further to go, at up to twice that rate


class Proposer:
    """Chooses the next recipe from the survey and from the trials so far."""

    def __init__(self, search: Search, space: Space, methods: list[str], max_epochs: int, seed: int) -> None:
        self.search, self.space, self.methods, self.seed = search, space, methods, seed
        self.trials = search["trials"]
        self.facts = search["survey"]
        safe = self.trials[0]
        self.tolerance = search["max_drop"]
        self.tried = [trial for trial in self.trials if trial.get("stopped") != "slow"]
        self.most_steps = max_epochs * self.facts["steps_per_epoch"]
        self.rate = self.facts["lr"]
        self.bits = recipe_in(safe).bits
        self.point = metric_in(search).usual_tolerance(search["dense"].get("score", 1.0)) or 1.0
        """In the metric's own points, the loss that counts as one point of accuracy does."""
        self.rounding = {"drop": 0.0, "divergence": 0.0}
        """What every trial loses by its rounding alone. Only against the dense model's outputs does that show."""
        chooses_rounding = space.varies("quant") and "quant" not in space.fixed
        # The first trial only rounds. That pays if it has worked and serves the goal.
        rounding_pays = safe["status"] == "finished"
        if rounding_pays and space.goal == "latency":
            rounding_pays = safe["validation"].get("speedup", 1.0) >= 1
        if chooses_rounding and not rounding_pays:
            self.bits = None
            self.facts = self.facts | {"bits": []}
        elif self.facts.get("imitates") and passes(search, safe) and safe["validation"]["drop_low"] > 0:
            self.rounding = safe["validation"]
        if chooses_rounding and rounding_pays:
            has_lost = safe["validation"]["drop_low"] > 0 or not passes(search, safe)
            space.careful = has_lost and not self.rounding["drop"]
        trained = [trial for trial in measured(search) if trial["origin"] != "safe" and not recipe_in(trial).method]
        self.parents = trained if space.carries else []
        self.every = candidates(self.facts, space.goal, self.bits)
        self.by_shape = {candidate.recipe.shape: candidate for candidate in self.every}
        self.clock = Clock(search, lambda trial: self.candidate_of(trial).effort)

    def candidate_of(self, trial: Trial) -> Candidate:
        return self.by_shape.get(recipe_in(trial).shape, self.every[-1])

    def _learned(self, recipe: Recipe) -> float:
        """Return what its own training and that of the trials before it are worth, in steps."""
        if not recipe.parent:
            return recipe.steps
        earlier = recipe_in(self.trials[recipe.parent - 1])
        return recipe.steps + self._learned(earlier) * (1 if earlier.shape == recipe.shape else _WORTH_BEFORE_A_CUT)

    def _filled(self, candidate: Candidate, seconds: float, **changes: Any) -> Recipe | None:
        """Return the candidate with its length and its parent, or None if no one run leads to it."""
        steps = self.clock.steps(seconds, candidate.effort, self.most_steps) if self.space.sets_length else 0
        epoch = self.facts["steps_per_epoch"]
        if steps >= 3 * epoch:  # so long a training is given in whole epochs
            steps -= steps % epoch
        rate = self.rate * min(max(candidate.damage / _SHALLOW_DAMAGE, 1), 4) ** 0.5
        recipe = replace(candidate.recipe, **{"steps": steps, "lr": rate, **changes})
        parents = [trial["number"] for trial in reversed(self.parents) if recipe.can_follow(recipe_in(trial))]
        if recipe.can_follow(Recipe()):
            parents.append(0)
        return max((replace(recipe, parent=parent) for parent in parents), key=self._learned, default=None)

    def _cheaper_than_best(self) -> list[Candidate]:
        """Return the candidates that would be a clear gain over the best trial that passes."""
        best = answer_of(self.search)
        if best is None:
            return self.every
        return [one for one in self.every if one.cost <= _MOST_COST_OF_BEST * self.candidate_of(best).cost]

    def _drop_by_cut(self, trial: Trial) -> float | None:
        """Return what a trial has lost beyond its rounding, or None if it does not tell."""
        if trial["origin"] == "safe" or self.candidate_of(trial).damage <= 0:
            return None
        if trial.get("stopped") == "hopeless":
            drop = _NEAR_MISS * self.tolerance + self.point
        elif trial["status"] == "finished":
            drop = trial["validation"]["judged_drop"]
        else:
            return None
        floor = self.rounding["drop"]
        least = floor / 4 or _LEAST_DROP_SHARE * self.tolerance
        return math.sqrt(max(max(drop, 0) ** 2 - floor**2, least**2))

    def _expected_drop(self, candidate: Candidate, steps: float) -> float:
        """Predict the drop from the trials so far, of which the nearer and the longer count more.

        The drop grows as the square root of the damage.
        """
        total = weights = 0.0
        for trial in self.trials:
            drop = self._drop_by_cut(trial)
            if drop is not None:
                other, length = self.candidate_of(trial), self._learned(recipe_in(trial)) + _HEAD_START_STEPS
                weight = length / (0.1 + math.log(candidate.cost / other.cost) ** 2)
                learned = (length / (steps + _HEAD_START_STEPS)) ** _LEARNING_POWER
                total += weight * drop * learned * (candidate.damage / other.damage) ** 0.5
                weights += weight
        if not weights:
            return self._first_guess(candidate, steps)
        return math.hypot(total / weights, self.rounding["drop"])

    def _first_guess(self, candidate: Candidate, steps: float) -> float:
        """Predict the drop before any cut has been trained: from what rounding has cost, or else from the survey."""
        if self.rounding["drop"]:
            recovered = max(_RECOVERY * self.rounding["divergence"], 1e-12)
            return self.rounding["drop"] * math.sqrt(1 + candidate.damage / recovered)
        allowed = min(_DAMAGE_FOR_A_POINT * max(self.tolerance / self.point, 0.25), _MOST_DAMAGE)
        if self.space.sets_length:
            allowed *= min((steps + _HEAD_START_STEPS) / _FULL_TRAINING_STEPS, 1) ** (2 * _LEARNING_POWER)
        damage, lost = self.facts.get("untrained", (1.0, 0.0))
        scored = lost / _RECOVERY * (candidate.damage / max(damage, 1e-12)) ** 1.5
        return float(max(self.tolerance * _USUAL_AIM * candidate.damage / allowed, scored))

    def _is_settled(self, candidate: Candidate, steps: float) -> bool:
        """Return whether this was tried, or a recipe of no more damage has missed with about as much training."""
        for trial in self.tried:
            if trial["origin"] != "ladder":
                continue
            other, passed = self.candidate_of(trial), passes(self.search, trial)
            if other == candidate and (passed or trial["status"] in ("running", "failed")):
                return True
            missed = trial["status"] in ("finished", "stopped") and not passed
            if missed and other.damage <= candidate.damage and self._learned(recipe_in(trial)) >= 0.75 * steps:
                return True
        return False

    def _untrained(self) -> Recipe | None:
        """Return the deepest cut of channels that should pass as it is, if it is worth the first trial."""
        if len(self.trials) > 1 or "untrained" not in self.facts or not self.space.may_skip_training:
            return None
        scored_damage, lost = self.facts["untrained"]
        lost = max(lost, _LEAST_UNTRAINED_DROP * self.point) * (SAMPLES / self.space.samples) ** 0.5
        for recipe, cost, damage, _ in self.every:
            cuts_channels_only = recipe == Recipe(channels=recipe.channels, bits=self.bits)
            should_pass = lost * damage <= _USUAL_AIM * self.tolerance * scored_damage
            if cuts_channels_only and should_pass and cost <= _MOST_COST_UNTRAINED:
                return replace(recipe, lr=self.rate)
        return None

    def _on_the_ladder(self, seconds: float, *, last: bool) -> Recipe | None:
        """Return the cheapest recipe that is expected to pass. With `last`, there is no time for a later one."""
        costs, drops = {}, {}
        for candidate in self._cheaper_than_best():
            recipe = self._filled(candidate, seconds)
            if recipe and not self._is_settled(candidate, self._learned(recipe)):
                costs[recipe], drops[recipe] = candidate.cost, self._expected_drop(candidate, self._learned(recipe))
        # A recipe is no step on the way if a cheaper one, even one too far off for now, should lose less.
        least_so_far = dict(zip(drops, accumulate(drops.values(), min), strict=True))
        floor = min((self.candidate_of(trial).cost for trial in self.tried[1:]), default=0.0) / _LONGEST_JUMP
        rungs = [recipe for recipe in drops if costs[recipe] >= floor and drops[recipe] == least_so_far[recipe]]
        # Short trials read low, so a near miss is followed by a moderate step back, while there is time for another.
        near = [t for t in measured(self.search)[1:] if t["validation"]["judged_drop"] < _NEAR_MISS * self.tolerance]
        if near and not last:
            ceiling = _LONGEST_JUMP * max(self.candidate_of(trial).cost for trial in near)
            rungs = [recipe for recipe in rungs if costs[recipe] <= ceiling] or rungs
        share = _AIM_OF_ONLY_TRIAL if last and len(self.tried) == 1 else _USUAL_AIM
        aim = share * self.tolerance + (1 - share) * self.rounding["drop"]
        cheapest = next((costs[recipe] for recipe in rungs if drops[recipe] <= aim), math.inf)
        as_cheap = (recipe for recipe in rungs if costs[recipe] <= _AS_CHEAP * cheapest)
        return min(as_cheap, key=drops.__getitem__, default=None)

    def _with_a_method(self, seconds: float) -> Recipe | None:
        """Return the best recipe so far with one of the user's methods that has not had its turn."""
        used = [trial["recipe"]["method"] for trial in self.tried]
        waiting = [method for method in self.methods if method not in used]
        if not waiting or (len(self.trials) < 2 and len(self.every) > 1):
            return None
        best = best_of(self.search)
        return self._filled(self.every[-1] if best is None else self.candidate_of(best), seconds, method=waiting[0])

    def _sampled(self, seconds: float) -> Recipe | None:
        """Return a recipe just beyond the edge, with the learning rate and the mix that Optuna asks for."""
        import optuna

        beyond = [candidate for candidate in self._cheaper_than_best() if self._filled(candidate, seconds)]
        beyond.sort(key=lambda candidate: candidate.damage)
        if not beyond or (self.space.sets_length and not self.clock.steps(seconds, beyond[0].effort, self.most_steps)):
            return None
        distributions: dict[str, Any] = {
            "lr": optuna.distributions.FloatDistribution(self.rate / 4, self.rate * 4, log=True),
            "mix": optuna.distributions.IntDistribution(0, _SAMPLED_MIXES - 1),
        }
        sampler = optuna.samplers.TPESampler(n_startup_trials=3, seed=(self.seed + len(self.trials)) % 2**32)
        study = optuna.create_study(sampler=sampler)
        unit = max(self.tolerance, 0.1 * self.point)
        for trial in measured(self.search):
            if trial["origin"] in ("ladder", "sampler"):
                figures, recipe = trial["validation"], recipe_in(trial)
                value = math.log(figures[COSTS[self.space.goal]]) + figures["judged_drop"] / unit
                chosen = {"lr": recipe.lr, "mix": recipe.mix}
                study.add_trial(optuna.trial.create_trial(params=chosen, distributions=distributions, value=value))
        asked = study.ask(distributions).params
        return self._filled(beyond[asked["mix"] % len(beyond)], seconds, **asked)

    def next(self, left: float) -> tuple[Recipe, str] | None:
        """Return the next recipe with its origin, or None if the seconds `left` are too few or nothing is left."""
        if left < self.clock.overhead:
            return None
        seconds = self.clock.share(left)
        if recipe := self._with_a_method(seconds):
            return recipe, "method"
        if recipe := self._untrained() or self._on_the_ladder(seconds, last=seconds > 0.9 * left):
            return recipe, "ladder"
        if recipe := self._sampled(seconds):
            return recipe, "sampler"
        return None
