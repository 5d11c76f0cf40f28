"""Choosing the next recipe to try.

Before any trial, a quick "survey" estimates two figures for every recipe. Its "cost" is its latency or its size. Its
"damage" is the relative squared error of the model's output before any training. A trial then measures the "drop": the
points of score that are lost after training. It passes if its `judged_drop`, the drop corrected for luck, is within the
user's tolerance. A "cut" is a recipe that does more than the first trial, which only quantizes.

The search first looks for the "edge": the cheapest recipe that stays within the tolerance. The recipes that it tries
for this are called the "ladder". Each trial continues from the most trained earlier trial that can be compressed
further into its recipe. So the training adds up, and the edge moves to ever cheaper recipes. Once the ladder has
nothing more to try, Optuna varies the learning rate and the mix of methods just beyond the edge.
"""

import math
from dataclasses import replace
from itertools import accumulate
from operator import attrgetter
from typing import Any

from paring.records.metrics import metric_in
from paring.records.searches import COSTS, Search, Trial, best_of, cheapest_passing, measured, passes
from paring.search.candidates import Candidate, candidates
from paring.search.recipes import SAMPLES, Recipe, Space, recipe_in
from paring.search.schedule import Clock

# Which recipe is worth a trial
_MOST_COST_OF_BEST = 0.92  # a share of the best answer's cost; a smaller gain is hardly more than timing noise
_LONGEST_JUMP = 2.0  # the trials so far predict little about a recipe whose cost differs by more than this factor
_AS_CHEAP = 1.05  # costs are estimates, so the least expected drop wins among those within this factor of the cheapest
_MOST_COST_UNTRAINED = 0.6  # an untrained cut that leaves more of the cost than this is not worth the time of a trial
_SAMPLED_MIXES = 4  # the sampler chooses among so many of the least harmful recipes beyond the edge
_NEAR_MISS = 3  # a trial that loses less than so many tolerances still tells where the edge is

# What share of the tolerance a trial aims at
_USUAL_AIM = 0.85  # the prediction is rough, and only a trial that passes can be the answer
_AIM_OF_ONLY_TRIAL = 0.5  # if there is time for only one cut, a miss would leave none to ship

# The drop to expect before any cut has been trained
_DAMAGE_FOR_A_POINT = 0.085  # a full training makes up for this much damage for each point of tolerance
_MOST_DAMAGE = 0.4  # it makes up for no more damage than this, however wide the tolerance is
_FULL_TRAINING_STEPS = 1400  # the length of a full training
_RECOVERY = 8  # a short training divides the damage by about this
_LEAST_UNTRAINED_DROP = 0.25  # the survey's cut counts as losing so many points at least, as it may have been lucky

# How the drop follows from the trials so far
_LEARNING_POWER = 0.3  # the drop falls with this power of the steps
_HEAD_START_STEPS = 30  # added to each length, so that an untrained trial has a finite weight
_WORTH_BEFORE_A_CUT = 0.7  # a step before a cut counts for this much, since the cut removes part of what it taught
# A trial counts as having lost at least this share of the tolerance. Otherwise, a trial that beat the dense model would
# predict that more damage scores better still.
_LEAST_DROP_SHARE = 0.125

# The learning rate
_SHALLOW_DAMAGE = 0.06  # up to this damage the survey's rate is used; a deeper cut gets up to twice that rate


class Proposer:
    """Chooses the next recipe from the survey and from the trials so far.

    `space` says which settings may vary, and each of `methods`, as `group=kind`, gets one extra trial. `self.facts` is
    what the survey has measured, and `self.bits` the bits of a weight in recipes that do not lower it (None for float).

    `space.sets_length` says that the search, and not the user, chooses how long a trial trains.

    If quantization alone has lost accuracy in the first trial, creating a proposer also sets `space.uses_qat`, which
    turns on quantization-aware training.
    """

    def __init__(self, search: Search, space: Space, methods: list[str]) -> None:
        self.search = search
        self.space = space
        self.methods = methods
        self.trials = search["trials"]
        self.facts = search["survey"]
        safe = self.trials[0]  # the first trial, which only quantizes
        self.tolerance = search["max_drop"]
        # A trial that was stopped for being slow may be proposed again, with fewer steps.
        self.tried = [trial for trial in self.trials if trial.get("stopped") != "slow"]
        self.most_steps = space.config.search.max_epochs * self.facts["steps_per_epoch"]
        self.base_lr = self.facts["lr"]
        self.bits = recipe_in(safe).bits
        # A dense score of 0 may give a usual tolerance of 0. Then 1 takes its place, to avoid a division by zero.
        self.usual_tolerance = metric_in(search).usual_tolerance(search["dense"].get("score", 1.0)) or 1.0
        """The loss, in the metric's own points, that is as bad as losing one point of accuracy."""
        self.rounding_drop = 0.0
        """What every trial loses by quantization alone. It stays zero unless the task imitates the dense model."""
        chooses_rounding = space.varies("quant") and "quant" not in space.fixed
        # Quantization pays if the first trial has finished and, where latency is the goal, is no slower than dense.
        rounding_pays = safe["status"] == "finished"
        if rounding_pays and space.goal == "latency":
            rounding_pays = safe["validation"].get("speedup", 1.0) >= 1
        if chooses_rounding and not rounding_pays:
            self.bits = None
            self.facts = self.facts | {"bits": []}  # offer no lower bit widths either
        # `drop_low` is the lower end of the drop's 95% interval. If it is above 0, the loss is more than chance.
        elif self.facts.get("imitates") and passes(search, safe) and safe["validation"]["drop_low"] > 0:
            self.rounding_drop = safe["validation"]["drop"]
        if chooses_rounding and rounding_pays:
            has_lost = safe["validation"]["drop_low"] > 0 or not passes(search, safe)
            space.uses_qat = has_lost and not self.rounding_drop
        cuts = [trial for trial in measured(search) if trial["origin"] != "safe" and not recipe_in(trial).method]
        self.parents = cuts if space.may_continue_trials else []  # the trials that a new one may continue
        self.candidates = candidates(self.facts, space.goal, self.bits)
        # A recipe's shape is how it compresses the model, without the settings of its training.
        self.by_shape = {candidate.recipe.shape: candidate for candidate in self.candidates}
        self.clock = Clock(search, lambda trial: self.candidate_of(trial).effort)

    def candidate_of(self, trial: Trial) -> Candidate:
        """Return the candidate that the trial has tried, or else the costliest one, which compresses least."""
        return self.by_shape.get(recipe_in(trial).shape, self.candidates[-1])

    def _effective_steps(self, recipe: Recipe) -> float:
        """Return the recipe's training steps plus those of the trials it continues, which count less after a cut."""
        if not recipe.parent:
            return recipe.steps
        earlier = recipe_in(self.trials[recipe.parent - 1])  # trials are numbered from 1
        worth = 1 if earlier.shape == recipe.shape else _WORTH_BEFORE_A_CUT
        return recipe.steps + self._effective_steps(earlier) * worth

    def _planned(self, candidate: Candidate, seconds: float, **changes: Any) -> Recipe | None:
        """Return the candidate's recipe with a learning rate, a parent trial, and the steps that fit into `seconds`.

        The parent is the one that gives the most training in all. `changes` replace fields of the recipe. Return None
        if one run cannot reach the recipe, either from a trial or from the dense model.
        """
        steps = self.clock.steps(seconds, candidate.effort, self.most_steps) if self.space.sets_length else 0
        steps_per_epoch = self.facts["steps_per_epoch"]
        if steps >= 3 * steps_per_epoch:  # so long a training is given in whole epochs
            steps -= steps % steps_per_epoch
        lr = self.base_lr * min(max(candidate.damage / _SHALLOW_DAMAGE, 1), 4) ** 0.5  # 1 to 2 times the survey's
        recipe = replace(candidate.recipe, **{"steps": steps, "lr": lr, **changes})
        # The latest trial comes first, so that it wins a tie.
        parents = [trial["number"] for trial in reversed(self.parents) if recipe.can_follow(recipe_in(trial))]
        if recipe.can_follow(Recipe()):  # the default recipe is the dense model, which as a parent has the number 0
            parents.append(0)
        return max((replace(recipe, parent=parent) for parent in parents), key=self._effective_steps, default=None)

    def _cheaper_than_best(self) -> list[Candidate]:
        """Return the candidates that would be a clear gain over the best trial that passes."""
        best = cheapest_passing(self.search)
        if best is None:
            return self.candidates
        return [
            candidate
            for candidate in self.candidates
            if candidate.cost <= _MOST_COST_OF_BEST * self.candidate_of(best).cost
        ]

    def _drop_beyond_rounding(self, trial: Trial) -> float | None:
        """Return the points that a trial has lost beyond what quantization alone loses, or None if that is unknown.

        The square of the whole drop is taken to be the sum of the squares of those two losses. A trial that was given
        up as hopeless counts as a clear miss.
        """
        if trial["origin"] == "safe" or self.candidate_of(trial).damage <= 0:
            return None
        if trial.get("stopped") == "hopeless":
            drop = _NEAR_MISS * self.tolerance + self.usual_tolerance
        elif trial["status"] == "finished":
            drop = trial["validation"]["judged_drop"]
        else:
            return None
        # The result is at least a quarter of what quantization loses, or a share of the tolerance if that is zero.
        least = self.rounding_drop / 4 if self.rounding_drop else _LEAST_DROP_SHARE * self.tolerance
        return math.sqrt(max(max(drop, 0) ** 2 - self.rounding_drop**2, least**2))

    def _expected_drop(self, candidate: Candidate, steps: float) -> float:
        """Predict the candidate's drop after so many `steps`, as a weighted mean over the trials so far.

        Each trial's drop is scaled to this length of training, and by the square root of the ratio of the damages. A
        trial weighs more if it trained for longer, and if its cost is nearer to the candidate's.
        """
        total = weight_sum = 0.0
        for trial in self.trials:
            drop = self._drop_beyond_rounding(trial)
            if drop is not None:
                other = self.candidate_of(trial)
                other_steps = self._effective_steps(recipe_in(trial)) + _HEAD_START_STEPS
                # The 0.1 keeps the weight finite for a trial of the same cost.
                weight = other_steps / (0.1 + math.log(candidate.cost / other.cost) ** 2)
                training_factor = (other_steps / (steps + _HEAD_START_STEPS)) ** _LEARNING_POWER
                total += weight * drop * training_factor * (candidate.damage / other.damage) ** 0.5
                weight_sum += weight
        if not weight_sum:
            return self._first_guess(candidate, steps)
        # Add the loss by quantization back, as the root of a sum of squares.
        return math.hypot(total / weight_sum, self.rounding_drop)

    def _first_guess(self, candidate: Candidate, steps: float) -> float:
        """Predict the drop before any cut has been trained.

        Use what quantization alone has cost, if that is known. Otherwise take the larger of two estimates: one from the
        damage that so many `steps` usually make up for, and one from the untrained cut that the survey has scored.
        """
        if self.rounding_drop:
            # The first trial's drop came with a known divergence from the dense model. The cut's damage, divided by
            # `_RECOVERY`, adds to that divergence, and the drop is taken to grow with the square root of the sum.
            equivalent_damage = max(_RECOVERY * self.trials[0]["validation"]["divergence"], 1e-12)
            return self.rounding_drop * math.sqrt(1 + candidate.damage / equivalent_damage)
        # This is the damage that a full training is expected to make up for. It grows with the tolerance, which counts
        # as at least a quarter of the usual one.
        tolerable_damage = min(_DAMAGE_FOR_A_POINT * max(self.tolerance / self.usual_tolerance, 0.25), _MOST_DAMAGE)
        if self.space.sets_length:
            # A training that is shorter than a full one makes up for less.
            tolerable_damage *= min((steps + _HEAD_START_STEPS) / _FULL_TRAINING_STEPS, 1) ** (2 * _LEARNING_POWER)
        # If the survey has scored no cut, the drop of 0 leaves only the first estimate.
        scored_damage, scored_drop = self.facts.get("untrained", (1.0, 0.0))
        # Scale that cut's drop down for the training, and by the ratio of the damages to the power of 1.5.
        from_survey = scored_drop / _RECOVERY * (candidate.damage / max(scored_damage, 1e-12)) ** 1.5
        return float(max(self.tolerance * _USUAL_AIM * candidate.damage / tolerable_damage, from_survey))

    def _is_settled(self, candidate: Candidate, steps: float) -> bool:
        """Return whether the ladder's trials so far make a trial of this candidate pointless.

        It is pointless if the candidate has passed, has failed or is running. It is also pointless if a recipe with no
        more damage has missed the tolerance after at least three quarters as many training `steps`.
        """
        for trial in self.tried:
            if trial["origin"] != "ladder":
                continue
            other = self.candidate_of(trial)
            passed = passes(self.search, trial)
            if other == candidate and (passed or trial["status"] in ("running", "failed")):
                return True
            missed = trial["status"] in ("finished", "stopped") and not passed
            if missed and other.damage <= candidate.damage and self._effective_steps(recipe_in(trial)) >= 0.75 * steps:
                return True
        return False

    def _untrained_window(self) -> Recipe | None:
        """Return the recipe with the shortest window that should pass without training, and has not been tried.

        The window is the fixed length to which a model of speech, such as Whisper, pads its input. Such trials are
        quick, so they follow the first trial directly, and go on until one of them passes.
        """
        later_trials = self.trials[1:]
        if not self.space.may_skip_training or any(passes(self.search, trial) for trial in later_trials):
            return None
        tried = [recipe_in(trial) for trial in later_trials]
        for scale, drop in sorted(self.facts.get("windows", ())):
            recipe = Recipe(scale=scale, bits=self.bits, lr=self.base_lr)
            if drop <= _AIM_OF_ONLY_TRIAL * self.tolerance and recipe not in tried:
                return recipe
        return None

    def _untrained_cut(self) -> Recipe | None:
        """Return the deepest cut of channels that should pass without training, if one saves enough.

        Such a cut is only proposed directly after the first trial.
        """
        if len(self.trials) > 1 or "untrained" not in self.facts or not self.space.may_skip_training:
            return None
        scored_damage, scored_drop = self.facts["untrained"]  # of the one cut that the survey has made and scored
        scored_drop = max(scored_drop, _LEAST_UNTRAINED_DROP * self.usual_tolerance)
        # A trial that calibrates on more samples than the survey did is expected to lose less.
        scored_drop *= (SAMPLES / self.space.samples) ** 0.5
        for recipe, cost, damage, _ in self.candidates:
            cuts_channels_only = recipe == Recipe(channels=recipe.channels, bits=self.bits)
            # The drop is taken to be in proportion to the damage. Both sides are multiplied by `scored_damage`.
            should_pass = scored_drop * damage <= _USUAL_AIM * self.tolerance * scored_damage
            if cuts_channels_only and should_pass and cost <= _MOST_COST_UNTRAINED:
                return replace(recipe, lr=self.base_lr)
        return None

    def _on_the_ladder(self, seconds: float, *, is_last: bool) -> Recipe | None:
        """Return the cheapest recipe that is expected to pass after a trial of so many `seconds`.

        If none is expected to pass, return the one with the least expected drop. `is_last` says that there is no time
        for another trial after this one.
        """
        costs = {}
        drops = {}
        for candidate in self._cheaper_than_best():
            recipe = self._planned(candidate, seconds)
            if recipe and not self._is_settled(candidate, self._effective_steps(recipe)):
                costs[recipe] = candidate.cost
                drops[recipe] = self._expected_drop(candidate, self._effective_steps(recipe))
        # The recipes come from the cheapest up. One is skipped if a cheaper one is expected to lose less. It is also
        # skipped if it is far cheaper than any cut so far, but even then it still rules out the costlier ones.
        least_so_far = dict(zip(drops, accumulate(drops.values(), min), strict=True))
        least_cost = min((self.candidate_of(trial).cost for trial in self.tried[1:]), default=0.0) / _LONGEST_JUMP
        offered = [recipe for recipe in drops if costs[recipe] >= least_cost and drops[recipe] == least_so_far[recipe]]
        # A short trial loses more than a longer one would. So as long as there is time for a further trial, do not
        # retreat to a recipe that costs far more than the trials which passed or nearly passed.
        near_trials = [
            trial
            for trial in measured(self.search)[1:]  # all but the first, which only quantizes
            if trial["validation"]["judged_drop"] < _NEAR_MISS * self.tolerance
        ]
        if near_trials and not is_last:
            most_cost = _LONGEST_JUMP * max(self.candidate_of(trial).cost for trial in near_trials)
            offered = [recipe for recipe in offered if costs[recipe] <= most_cost] or offered  # unless none is left
        share = _AIM_OF_ONLY_TRIAL if is_last and len(self.tried) == 1 else _USUAL_AIM
        # The aim lies that share of the way from what quantization alone loses to the tolerance.
        aim = share * self.tolerance + (1 - share) * self.rounding_drop
        # If no recipe meets the aim, the cost is infinite, so all count as cheap and the least expected drop wins.
        cheapest = next((costs[recipe] for recipe in offered if drops[recipe] <= aim), math.inf)
        as_cheap = (recipe for recipe in offered if costs[recipe] <= _AS_CHEAP * cheapest)
        return min(as_cheap, key=drops.__getitem__, default=None)

    def _with_extra_method(self, seconds: float) -> Recipe | None:
        """Return the best recipe so far, with the next of the extra `methods` that no trial has used yet.

        These methods wait until one recipe besides the first has been tried, unless there is no other recipe to try.
        """
        used = [trial["recipe"]["method"] for trial in self.tried]
        waiting = [method for method in self.methods if method not in used]
        if not waiting or (len(self.trials) < 2 and len(self.candidates) > 1):
            return None
        best = best_of(self.search)
        candidate = self.candidates[-1] if best is None else self.candidate_of(best)
        return self._planned(candidate, seconds, method=waiting[0])

    def _sampled(self, seconds: float) -> Recipe | None:
        """Return a recipe just beyond the edge, with the learning rate and the mix of methods that Optuna suggests.

        The "mix" is an index into the recipes beyond the edge, from the least damage up. The study is built anew from
        the finished trials. It minimises log(cost) + drop / tolerance.
        """
        import optuna

        beyond = [candidate for candidate in self._cheaper_than_best() if self._planned(candidate, seconds)]
        beyond.sort(key=attrgetter("damage"))
        if not beyond or (self.space.sets_length and not self.clock.steps(seconds, beyond[0].effort, self.most_steps)):
            return None
        distributions: dict[str, Any] = {
            "lr": optuna.distributions.FloatDistribution(self.base_lr / 4, self.base_lr * 4, log=True),
            "mix": optuna.distributions.IntDistribution(0, _SAMPLED_MIXES - 1),
        }
        seed = (self.space.config.seed + len(self.trials)) % 2**32
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=3, seed=seed))
        drop_unit = max(self.tolerance, 0.1 * self.usual_tolerance)  # so that a tiny tolerance cannot drown the cost
        for trial in measured(self.search):
            if trial["origin"] in ("ladder", "sampler"):
                figures = trial["validation"]
                recipe = recipe_in(trial)
                value = math.log(figures[COSTS[self.space.goal]]) + figures["judged_drop"] / drop_unit
                parameters = {"lr": recipe.lr, "mix": recipe.mix}
                study.add_trial(optuna.trial.create_trial(params=parameters, distributions=distributions, value=value))
        suggested = study.ask(distributions).params
        # There may be fewer recipes than mixes, so the index wraps around.
        return self._planned(beyond[suggested["mix"] % len(beyond)], seconds, **suggested)

    def next(self, left: float) -> tuple[Recipe, str] | None:
        """Return the next recipe and what proposed it, or None if no recipe is worth trying in the seconds `left`."""
        if left < self.clock.overhead:
            return None
        seconds = self.clock.trial_seconds(left)
        if recipe := self._with_extra_method(seconds):
            return recipe, "method"
        if recipe := self._untrained_window() or self._untrained_cut():
            return recipe, "ladder"
        # A trial that gets nearly all the time that is left is the last one.
        if recipe := self._on_the_ladder(seconds, is_last=seconds > 0.9 * left):
            return recipe, "ladder"
        if recipe := self._sampled(seconds):
            return recipe, "sampler"
        return None
