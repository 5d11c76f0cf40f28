"""Scoring trials' files on the validation split, and timing them, in the search's own process while no trial runs."""

from pathlib import Path
from typing import Any

from paring.graph.axes import of_size
from paring.graph.spool import Spool
from paring.layers.checkpoints import read_checkpoint
from paring.reports.terminal import Bars
from paring.run.start import opened
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record
from paring.run.stored import unpacked
from paring.run.workload import Source
from paring.scoring.pairs import paired_drop
from paring.scoring.scorer import evaluate
from paring.targets.target import Timing


class Evaluator:
    """`dense` is the folder of the trial that compressed nothing."""

    def __init__(self, record: Record, dense: RunFolder, source: Source) -> None:
        section, config = read_checkpoint(dense.checkpoint)["paring"], record.config
        job = opened(record, dense, Bars(enabled=False), source, section)
        self.config, self.target, self.data, self.task = config, job.target, job.data, job.task()
        self.file, self.model = dense.path / job.target.supports.file_name, unpacked(job.build, section["dense"])
        self.data.require_labels("val", "a search", "give a val folder with labels, or set task=fidelity")
        self.batch = of_size(self.model, self.data.typical, config["export"]["latency_batch"])
        self.targets = [target for _, target in self.data.evaluation("val")]
        self.dense = self._outputs(self.file)

    def _outputs(self, path: Path) -> Spool[Any]:
        session = self.target.open(path)
        return Spool((session.predict(x) for x, _ in self.data.evaluation("val")), Path(self.config["cache_dir"]))

    def _times(self, *paths: Path) -> list[Timing] | None:
        settings = self.config["export"]
        options: dict[str, Any] = {"threads": settings["latency_threads"], "seconds": settings["latency_seconds"]}
        return self.target.time([self.file, *paths], self.batch, **options)

    def dense_figures(self) -> dict[str, float]:
        scores, timings = evaluate(self.task, self.dense, self.targets), self._times()
        figures = {"score": scores[self.task.metric.name], "samples": sum(map(len, self.targets))}
        return figures | ({"latency_ms": timings[0].ms} if timings else {}) | {"bytes": self.file.stat().st_size}

    def figures(self, path: Path, dense_ms: float | None) -> dict[str, float]:
        """The machine's speed drifts, so its time is `dense_ms` over the speed-up that is seen in turns."""
        outputs, times = self._outputs(path), {}
        if dense_ms is not None and (timings := self._times(path)):
            speedup, (low, high) = timings[0].ms / timings[1].ms, timings[1].speedup_range(timings[0])
            times = {"latency_ms": dense_ms / speedup, "speedup": speedup, "speedup_low": low, "speedup_high": high}
        scores = evaluate(self.task, outputs, self.targets, self.dense)
        return {
            "score": scores[self.task.metric.name],
            "dense_agreement": scores["agreement"],
            "divergence": scores["divergence"],
            **paired_drop(self.task, outputs, self.dense, self.targets),
            **times,
            "bytes": path.stat().st_size,
            "times_smaller": self.file.stat().st_size / path.stat().st_size,
        }
