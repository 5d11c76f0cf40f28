"""The context that a run gives its methods: data in, and sensitivity tables and plans out to its folder."""

from operator import itemgetter
from pathlib import Path

from paring.callbacks.context import Context
from paring.config.schema import Config
from paring.data.batches import Batch, Data, first_samples
from paring.files import read_mapping, write_json
from paring.graph.spool import Spool
from paring.reports.terminal import Bars, show_plan
from paring.run.assembly import task_for
from paring.run.storage.folder import RunFolder


def context_for(config: Config, folder: RunFolder, data: Data, bars: Bars) -> Context:
    calibration, scratch = config["calibration"], Path(config["cache_dir"])
    findings = {path.stem: read_mapping(path) for path in folder.path.glob("sensitivity*.json")}

    def keep(name: str) -> None:
        folder.manifest().claim([f"{name}.json"])
        write_json(folder.path / f"{name}.json", findings[name])
        if name.startswith("plan"):
            show_plan(findings[name])

    def validation_batches(samples: int) -> Spool[Batch]:
        data.require_labels("val", "a sensitivity scan", "give a val folder with a folder for each class")
        return Spool(first_samples(data.evaluation("val"), samples), scratch)

    return Context(
        train_batches=lambda: data.calibration(config["seed"], calibration["samples"], calibration["views"]),
        validation_batches=validation_batches,
        trains=bool(config["trainer"]["max_epochs"]),
        progress=bars,
        findings=findings,
        on_finding=keep,
        scratch=scratch,
        inputs_of=itemgetter(0),
        task=task_for(config, data),
    )
