"""Running a search, from its dense (uncompressed) baseline to its report.

A search runs trials, each of which compresses the model by one recipe. It looks for the fastest or smallest file whose
score drops by no more than the tolerance, `max_drop`, which is counted in points of the metric.

The first trial only quantizes. A "survey" then measures, without training, what each method saves and costs, and the
later trials are planned from it. `self.search` is the content of `search.json`.
"""

import time
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

import torch

from paring.config.plugins import goes_by_blocks
from paring.errors import ParingError
from paring.models.heads import keeps_head
from paring.plugins.method import GROUPS
from paring.records.metrics import metric_in
from paring.records.searches import TIME_RAN_OUT, Trial, best_of, cheapest_passing, lineage, measured, passes
from paring.records.summaries import History
from paring.reports.answers import MAY_BE_LEARNED, gains
from paring.reports.labels import short_label
from paring.reports.terminal import say, warn
from paring.run.processes.process import SIGNALS, Interrupted
from paring.run.shipping.closing import close_search, log_trial
from paring.run.storage.records import Record
from paring.run.trials import RESULT, STOP, TrialOrder
from paring.run.workload import from_config
from paring.search.budgets import next_in_one_shot
from paring.search.evaluator import Evaluator
from paring.search.judgement import judged_drop
from paring.search.launcher import Job, Launcher, Outcome
from paring.search.proposals import Proposer
from paring.search.recipes import Recipe, Space, recipe_in
from paring.search.survey import survey
from paring.search.trial_log import TrialLog
from paring.system.files import read_mapping

_MOST_FAILURES = 4  # so many failures in a row end the search, since their cause is unlikely to lie in the recipes
# A trial is given up if, halfway through its training, it has lost `_HOPELESS_TOLERANCES` times the tolerance, plus
# `_NOISE_POINTS`. For a metric that is not a share, a quarter of the dense score takes the place of those points.
_HOPELESS_TOLERANCES = 3
_NOISE_POINTS = 6
_OVERTIME_SHARE = 0.04  # a trial may run over its time by this share of the search's minutes
_CTRL_C_STATUS = 130  # the exit status after Ctrl-C


@dataclass
class Loop:
    """Proposes trials, has the `launcher` run them, and keeps their outcomes in the `log`.

    `space` says which settings may vary. Each of `methods`, written as `group=kind`, gets one extra trial.
    """

    record: Record
    log: TrialLog
    space: Space
    methods: list[str]
    launcher: Launcher

    def __post_init__(self) -> None:
        self.config = self.record.config
        self.search = self.log.search
        self.trials = self.search["trials"]
        self.in_one_shot = goes_by_blocks(self.config)  # true for a language model that is compressed block by block

    @cached_property
    def evaluator(self) -> Evaluator:
        """The scorer and timer of the trials' files. It is built on first use, since it needs the baseline's files."""
        torch.set_num_threads(self.record.threads)
        return Evaluator(self.record, self.log.dense, self.launcher.source or from_config)

    def _run_baseline(self) -> None:
        """Run the trial that compresses nothing, unless it has run already. Measure it, and settle the tolerance."""
        dense = self.log.dense  # the baseline's folder
        began = time.time()
        is_fresh = not (dense.path / RESULT).exists()
        if is_fresh:
            switched_off = {group: {"kind": "none"} for group in (*GROUPS, "logger")}
            # The baseline trial does not train. To Lightning, -1 steps means that only the epochs set the length.
            dense_config = self.config.changed(
                **switched_off, trainer=self.config.trainer.changed(max_epochs=0, max_steps=-1)
            )
            # The baseline is a chain of one step, which has no overrides.
            record = replace(self.launcher.record_for(steps=[[]], start=None), config=dense_config)
            record.identify()  # computes the record's digests again, for the changed config
            (outcome,) = self.launcher.run([Job(record, dense.path, limits={}, quiet=False)])
            if outcome.error is not None:
                raise ParingError(f"the dense baseline failed: {outcome.error}")
        self.search.setdefault("metric", asdict(self.evaluator.scorer.metric))
        # In a continued search, the time that was just spent on loading the data again does not count.
        self._measure_dense(began if is_fresh else time.time())
        # If the user has set no tolerance, the search's is 0 until it is worked out here from the dense score.
        if self.config.search.max_drop is None and not self.search["max_drop"]:
            self.search["max_drop"] = metric_in(self.search).usual_tolerance(self.search["dense"]["score"])
        self.log.save()

    def _measure_dense(self, began: float) -> None:
        """Score and time the dense model, and warn if it may have been trained on the validation samples.

        This also starts the search's clock: when the dense model's checkpoint was written, but no earlier than `began`.
        """
        checkpoint = self.log.dense.checkpoint
        self.log.counted_until = max(checkpoint.stat().st_mtime, began) if checkpoint.exists() else began
        if "dense" in self.search:
            return
        figures = self.evaluator.dense_figures()
        if self.search["goal"] == "latency" and "latency_ms" not in figures:
            raise ParingError("nothing here can time this target, so set search.goal=size")
        self.search["dense"] = figures | {"seconds": time.time() - self.log.counted_until}
        run = self.evaluator.run
        was_given = self.config.weights is not None or self.config.model.kind == "given"
        # A validation split that was set aside from the training data may be among what the given weights learned.
        may_know_val = "val" in run.data.derived_splits and not run.imitates and not self.in_one_shot
        if may_know_val and (was_given or keeps_head(self.config, run.data.classes)):
            self.search["val_may_be_learned"] = True
            warn(MAY_BE_LEARNED)

    def _seconds_for_trials(self) -> float:
        """Return the seconds that are left for trials.

        Some time is kept for the winner's final run, which exports and scores it and the dense model.
        """
        dense_seconds = self.search["dense"]["seconds"]  # how long exporting and measuring the dense model took
        data = self.evaluator.run.data
        if "survey" not in self.search:  # no forward pass has been timed, so make a rough guess
            return self.log.seconds_left - 3 * dense_seconds
        # An estimate of the final run's work, counted in forward passes of one batch. Ten seconds are a margin.
        batches = 3 * data.batch_count("test") + 1.5 * data.batch_count("val")
        return self.log.seconds_left - float(dense_seconds + 10 + self.search["survey"]["forward_seconds"] * batches)

    def _record_of(self, trial: Trial) -> Record:
        """Return the config and the overrides with which to run this trial."""
        ancestry = lineage(self.search, trial)  # the trials that this one continues, and then itself
        start = self.log.folder(ancestry[-2]).path if len(ancestry) > 1 else None  # the folder of the trial's parent
        return self.launcher.record_for([step["overrides"] for step in ancestry], start)

    def _overrides(self, recipe: Recipe) -> list[str]:
        """Return the overrides that take the recipe's parent, or else the dense model, to this recipe."""
        # `parent` is the number of the trial that the recipe continues. Trials are numbered from 1, and 0 means none.
        earlier = recipe_in(self.trials[recipe.parent - 1]) if recipe.parent else Recipe()
        return self.space.overrides(recipe, earlier)

    def _add(self, recipe: Recipe, origin: str, seconds: float = 0.0) -> None:
        """Add a trial that is still to run. `origin` names what proposed it, and its training may take `seconds`.

        If the recipe does not give a valid config, the trial is added as a failed one.
        """
        overrides = self._overrides(recipe)
        trial = Trial(
            number=len(self.trials) + 1,
            label=" ".join(overrides),
            origin=origin,
            recipe=asdict(recipe),
            overrides=overrides,
            command="",
            status="running",
        )
        if recipe.steps and seconds:
            trial["allowed_seconds"] = seconds
        try:
            record = self._record_of(trial)
            label = self.space.label(recipe, record.config) if recipe.parent else short_label(record.config)
            trial.update({"label": label, "command": record.shell_command()})
        except ParingError as error:
            trial.update({"status": "failed", "reason": str(error), "seconds": 0.0})
            warn(f"trial {trial['number']} ({trial['label']}) failed: {error}")
        self.trials.append(trial)

    def _limits(self, trial: Trial) -> TrialOrder:
        """Return the limits at which a trial stops itself."""
        metric = self.evaluator.scorer.metric
        dense_score = self.search["dense"]["score"]
        noise = _NOISE_POINTS if metric.is_share else 0.25 * metric.points * abs(dense_score)
        limits = TrialOrder(
            hopeless=metric.worse_by(dense_score, _HOPELESS_TOLERANCES * self.search["max_drop"] + noise)
        )
        if "allowed_seconds" in trial:
            limits["seconds"] = trial["allowed_seconds"]
        return limits

    def _score(self, trial: Trial, folder: Path) -> History:
        """Score and time the file of a trial that has ended well. Return its training's history."""
        began = time.time()
        result = read_mapping(folder / RESULT)
        figures = self.evaluator.figures(folder / result["file"], self.search["dense"].get("latency_ms"))
        # The judged drop is the measured one corrected for luck. It is what the tolerance is compared with.
        figures["judged_drop"] = judged_drop(figures, [other["validation"] for other in measured(self.search)])
        trial.update(
            {
                "validation": figures,
                "status": "finished",
                "file": result["file"],
                "steps": result["steps"],
                "train_seconds": result["train_seconds"],
                "seconds": trial["seconds"] + time.time() - began,
                "warnings": result.get("warnings", []),
            }
        )
        verdict = "within" if passes(self.search, trial) else "outside"
        score_change = self.evaluator.scorer.metric.shown_points(-figures["drop"], "+")
        say(f"Trial {trial['number']}: {gains(figures)}, {score_change} points: {verdict} the tolerance")
        return cast(History, result["history"])

    def _record_outcome(self, trial: Trial, job: Job, outcome: Outcome) -> None:
        """Record how a trial has ended: score its file, or note why it did not finish. Then update `best/` and W&B."""
        trial["seconds"] = trial.get("seconds", 0.0) + outcome.seconds
        history: History = []
        try:
            if outcome.error is not None:
                raise ParingError(outcome.error)
            history = self._score(trial, job.folder)
        except Exception as error:  # a runtime that refuses the file may raise an error of any class
            SIGNALS.check()  # if a signal has come, this raises `Interrupted`, and the trial does not count as failed
            if outcome.error == TIME_RAN_OUT:  # the error of a job that was stopped at its deadline
                trial["stopped"] = "late"
            elif outcome.error is not None and (job.folder / STOP).exists():  # the trial stopped itself, and wrote why
                trial.update(cast(Trial, read_mapping(job.folder / STOP)))
            trial.update({"status": "stopped" if "stopped" in trial else "failed", "reason": str(error)})
            warn(f"trial {trial['number']} ({trial['label']}) {trial['status']}: {error}")
        self.log.save()
        self.log.keep_best()
        log_trial(job.record, self.log.path, trial, history)

    def _run_open_trials(self) -> None:
        """Run the trials that have been added and have not ended, and record their outcomes."""
        trials = [trial for trial in self.trials if trial["status"] == "running"]
        self.log.save()
        if not trials:
            return
        deadline = None  # the first trial always runs to its end, so that there is an answer
        if len(self.trials) > 1:
            deadline = time.time() + self._seconds_for_trials() + _OVERTIME_SHARE * 60 * self.search["minutes"]
        jobs = []
        for trial in trials:
            jobs.append(Job(self._record_of(trial), self.log.folder(trial).path, self._limits(trial), deadline))
            recipe = recipe_in(trial)
            length = f", {recipe.steps} steps" if recipe.steps else ""
            start = f" after trial {recipe.parent}" if recipe.parent else ""
            say(f"{self._progress_prefix()} Trying {trial['number']}: {trial['label']}{length}{start}")
        for trial, job, outcome in zip(trials, jobs, self.launcher.run(jobs), strict=True):
            self._record_outcome(trial, job, outcome)

    def _progress_prefix(self) -> str:
        """Return the start of a line of progress, with the time that is left and the best trial that passes."""
        minutes, seconds = divmod(max(round(self.log.seconds_left), 0), 60)
        best = cheapest_passing(self.search)
        answer = "no answer yet" if best is None else f"best so far: {best['label']}, {gains(best['validation'])}"
        return f"[{minutes}:{seconds:02} left; {answer}]"

    def _add_next(self) -> bool:
        """Add the trial that is proposed next, and return False if nothing new fits into the time that is left."""
        left = self._seconds_for_trials()
        if self.in_one_shot:
            recipe = next_in_one_shot(self.search, self.space, left)
            if recipe is not None:
                self._add(recipe, origin="ladder")  # the name for trials that close in on the tolerance
            return recipe is not None
        if "survey" not in self.search:  # it was skipped, and without it no recipe can be planned
            return False
        proposer = Proposer(self.search, self.space, self.methods)
        proposal = proposer.next(left)
        if proposal is None:
            return False
        recipe, origin = proposal
        tried = [(trial["overrides"], recipe_in(trial).parent) for trial in proposer.tried]
        if (self._overrides(recipe), recipe.parent) in tried:
            return False
        self._add(recipe, origin, proposer.clock.allowed(left))
        return True

    def _propose(self) -> bool:
        """Add as many new trials as can run at once, and return whether any was added."""
        latest_statuses = [trial["status"] for trial in self.trials[-_MOST_FAILURES:]]
        if latest_statuses.count("failed") == _MOST_FAILURES:
            return False
        count_before = len(self.trials)
        for _ in range(min(self.launcher.slots, self.config.search.trials - count_before)):
            if not self._add_next():
                break
        return len(self.trials) > count_before

    def _survey(self) -> None:
        """Measure what each method saves and costs, if there is time for a trial after that."""
        has_time = self.config.search.trials > 1 and self.log.seconds_left > 2 * self.search["dense"]["seconds"]
        if has_time and "survey" not in self.search and not self.in_one_shot:
            say(f"{self._progress_prefix()} Measuring what each method saves and costs")
            self.space.facts = self.search["survey"] = survey(self.evaluator.run, self.evaluator.model, self.space)

    def _explore(self) -> None:
        """Run the "safe" trial, which only quantizes, then the survey, and then trials until none is proposed."""
        if not self.trials:
            # Weights of 7 bits cannot overflow a CPU's integer kernels. A language model gets 8.
            safe_bits = 8 if self.in_one_shot else 7
            self._add(Recipe(bits=safe_bits if self.space.varies("quant") else None), origin="safe")
        self.space.facts = self.search.get("survey", {})
        self._run_open_trials()
        self._survey()
        while self._propose():
            self._run_open_trials()

    def _finish(self) -> None:
        """Score the winner on the test split, and write the report."""
        self.log.keep_best()
        best = best_of(self.search)  # the cheapest trial that passes, or else the nearest to passing
        if best is not None and not self.log.best.summary.exists():
            say(f"Scoring {best['label']} on the test split")
            (outcome,) = self.launcher.run([Job(self._record_of(best), self.log.best.path, limits=None)])
            if outcome.error is not None:
                raise ParingError(f"the winner's run failed: {outcome.error}\nIts files are in {self.log.best.path}")
            self.search["test_scorings"] += 1
            test_warnings = read_mapping(self.log.best.summary)["warnings"]
            best["warnings"] = list(dict.fromkeys([*best.get("warnings", []), *test_warnings]))
        self.log.save()
        if best is None:
            causes = "".join(f"\n  {trial['label']}: {trial.get('reason')}" for trial in self.trials)
            raise ParingError(f"no trial has finished:{causes}")
        close_search(self.record, self.log.path)

    def run(self) -> None:
        """Run the whole search. After Ctrl-C, still score the best trial so far on the test split."""
        self.search["status"] = "running"
        self.log.save()
        try:
            self._run_baseline()
            self._explore()
            self.search["status"] = "finished"
            self._finish()
        except Interrupted as stop:
            self.search["status"] = "interrupted"
            self.log.save()
            try:
                if stop.status == _CTRL_C_STATUS and measured(self.search) and not self.log.best.summary.exists():
                    say("Keeping the best so far. Press Ctrl-C again to leave without its test score.")
                    SIGNALS.pending = 0  # forget this Ctrl-C
                    SIGNALS.deferred = False  # let the next one interrupt at once
                    self._finish()
            finally:
                kept = f" The best file so far is in {self.log.best.path}." if measured(self.search) else ""
                say(f"Stopped.{kept} To go on: {self.search['command']}")
            raise
