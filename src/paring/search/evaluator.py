"""Scoring trials' files on the validation split, and timing them, in the search's own process while no trial runs."""

from pathlib import Path

from paring.layers.checkpoints import read_checkpoint
from paring.reports.terminal import Bars
from paring.run.shipping.files import dense_artifact, graphs_of
from paring.run.shipping.scores import split_of, targets_of
from paring.run.start import opened
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record
from paring.run.stored import unpacked
from paring.run.workload import Source
from paring.scoring.pairs import paired_drop
from paring.scoring.scorer import evaluate
from paring.targets.artifact import Artifact
from paring.targets.timing import Timing


class Evaluator:
    """`folder` is that of the trial that compressed nothing."""

    def __init__(self, record: Record, folder: RunFolder, source: Source) -> None:
        section = read_checkpoint(folder.checkpoint)["paring"] if folder.checkpoint.exists() else None
        self.job = job = opened(record, folder, Bars(enabled=False), source, section)
        job.data.require_labels("val", "a search", "give a val folder with labels, or set task=fidelity")
        self.scorer, self.split, self.targets = job.scorer(), split_of(job, "val"), targets_of(job.data, "val")
        self.model = job.build(True) if section is None else unpacked(job.build, section["dense"])
        self.batch = job.sample(self.model, job.config.export.latency_batch)
        if job.target.weights_only:
            self.dense = dense_artifact(job, self.model)
        else:
            self.dense = job.backend.open_file(
                folder.path / job.target.file_for(next(iter(graphs_of(job, self.model, 0))))
            )

    def _times(self, *others: Artifact) -> list[Timing] | None:
        settings = self.job.config.export
        threads, seconds = settings.latency_threads, settings.latency_seconds
        return self.job.backend.time([self.dense, *others], self.batch, threads=threads, seconds=seconds, progress=None)

    def dense_figures(self) -> dict[str, float]:
        (outputs,) = self.job.backend.outputs(self.split, self.dense)
        score = evaluate(self.scorer, outputs, self.targets)[self.scorer.metric.name]
        figures = {"score": score, "samples": sum(map(len, self.targets)), "bytes": self.dense.size}
        if timings := self._times():
            figures["latency_ms"] = timings[0].ms
        return figures

    def figures(self, path: Path, dense_ms: float | None) -> dict[str, float]:
        """Return a file's figures. The machine's speed drifts, so its time is `dense_ms` over its speed-up."""
        file = self.job.backend.open_file(path)
        dense, outputs = self.job.backend.outputs(self.split, self.dense, file)
        scores = evaluate(self.scorer, outputs, self.targets, dense)
        figures = {
            "score": scores[self.scorer.metric.name],
            "dense_agreement": scores["agreement"],
            "divergence": scores["divergence"],
            **paired_drop(self.scorer, outputs, dense, self.targets),
            "bytes": file.size,
            "times_smaller": self.dense.size / file.size,
        }
        if dense_ms is not None and (timings := self._times(file)):
            speedup, (low, high) = timings[0].ms / timings[1].ms, timings[1].speedup_range(timings[0])
            figures |= {"latency_ms": dense_ms / speedup, "speedup": speedup, "speedup_low": low, "speedup_high": high}
        return figures
