"""The context that a run gives its methods: data in, and sensitivity tables and plans out to its folder."""

from operator import itemgetter

from paring.callbacks.context import Context
from paring.data.batches import Batch, first_samples
from paring.files import read_mapping, write_json
from paring.graph.spool import Spool
from paring.reports.terminal import show_plan
from paring.run.job import Job


def context_for(job: Job) -> Context:
    config, folder, data, calibration = job.config, job.folder, job.data, job.config["calibration"]
    findings = {path.stem: read_mapping(path) for path in folder.path.glob("sensitivity*.json")}

    def keep(name: str) -> None:
        folder.manifest().claim([f"{name}.json"])
        write_json(folder.path / f"{name}.json", findings[name])
        if name.startswith("plan"):
            show_plan(findings[name])

    def validation_batches(samples: int) -> Spool[Batch]:
        data.require_labels(
            "val", "a sensitivity scan", "give a val folder with a folder for each class, or set task=fidelity"
        )
        return Spool(first_samples(data.evaluation("val"), samples), job.scratch)

    return Context(
        train_batches=lambda: data.calibration(config["seed"], calibration["samples"], calibration["views"]),
        validation_batches=validation_batches,
        trains=bool(config["trainer"]["max_epochs"]),
        progress=job.bars,
        findings=findings,
        on_finding=keep,
        scratch=job.scratch,
        inputs_of=itemgetter(0),
        task=job.task(),
    )
