"""Scoring the exported files of a search's trials on the validation split, and timing them.

A trial is one of the runs that a search tries. Its file is measured in the search's own process, while no trial runs.
"""

from pathlib import Path

from paring.layers.checkpoints import read_checkpoint
from paring.records.summaries import Figures
from paring.reports.terminal import Bars
from paring.run.shipping.files import dense_artifact, graphs_of
from paring.run.shipping.scores import split_of, targets_of
from paring.run.start import open_run
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record
from paring.run.stored import stored_dense_model
from paring.run.workload import Source
from paring.scoring.pairs import paired_drop
from paring.scoring.scorer import evaluate
from paring.targets.artifact import Artifact
from paring.targets.timing import Timing


class Evaluator:
    """Scores and times files beside the dense model's file. `folder` holds the trial that compressed nothing.

    `record` holds the search's config, and `source` is the function that loads its data and model.
    """

    def __init__(self, record: Record, folder: RunFolder, source: Source) -> None:
        # This is Paring's part of that trial's checkpoint. Without one, the dense model is the pretrained one.
        section = read_checkpoint(folder.checkpoint)["paring"] if folder.checkpoint.exists() else None
        self.run = run = open_run(record, folder, Bars(enabled=False), source, section)
        run.data.require_labels("val", work="a search", advice="give a val folder with labels, or set task=fidelity")
        self.scorer = run.scorer()
        self.split = split_of(run, "val")
        self.targets = targets_of(run.data, "val")
        self.model = run.build(pretrained=True) if section is None else stored_dense_model(run.build, section["dense"])
        self.batch = run.sample(self.model, run.config.export.latency_batch)
        # `self.dense` is the dense model's exported file.
        if not run.target.holds_graph:  # a language model, whose dense file is exported into the cache
            self.dense = dense_artifact(run, self.model)
        else:  # the dense trial has written the file already
            # A model may be exported as several graphs, and is opened by the first one's file.
            first_graph = next(iter(graphs_of(run, self.model, samples=0)))
            self.dense = run.backend.open_file(folder.path / run.target.file_for(first_graph))

    def _times(self, *others: Artifact) -> list[Timing] | None:
        """Return the timings of the dense file and then of the `others`, or None if nothing can time them."""
        settings = self.run.config.export
        return self.run.backend.time(
            [self.dense, *others],
            self.batch,
            threads=settings.latency_threads,
            seconds=settings.latency_seconds,
            progress=None,
        )

    def dense_figures(self) -> Figures:
        """Return the dense file's validation score, the number of samples, its size, and its latency if timed."""
        (outputs,) = self.run.backend.outputs(self.split, self.dense)
        score = evaluate(self.scorer, outputs, self.targets)[self.scorer.metric.name]
        figures = {"score": score, "samples": sum(map(len, self.targets)), "bytes": self.dense.size}
        if timings := self._times():
            figures["latency_ms"] = timings[0].ms
        return figures

    def figures(self, path: Path, dense_ms: float | None) -> Figures:
        """Return the validation scores, the size and the speed of the file at `path`.

        The machine's speed drifts, so the file is timed in turns with the dense one, and its latency is given as
        `dense_ms` divided by its speed-up. Without `dense_ms`, it is not timed.
        """
        file = self.run.backend.open_file(path)
        dense_outputs, outputs = self.run.backend.outputs(self.split, self.dense, file)
        scores = evaluate(self.scorer, outputs, self.targets, dense_outputs)
        figures = {
            "score": scores[self.scorer.metric.name],
            "dense_agreement": scores["agreement"],
            "divergence": scores["divergence"],
            **paired_drop(self.scorer, outputs, dense_outputs, self.targets),  # the drop in score, with its error
            "bytes": file.size,
            "times_smaller": self.dense.size / file.size,
        }
        if dense_ms is not None and (timings := self._times(file)):
            dense_timing, timing = timings
            speedup = dense_timing.ms / timing.ms
            low, high = timing.speedup_range(dense_timing)
            figures |= {"latency_ms": dense_ms / speedup, "speedup": speedup, "speedup_low": low, "speedup_high": high}
        return figures
