"""Keeping a search's folder: `search.json`, a folder for each trial, and in `best/` a copy of the best trial's files.

A trial is one of the runs that a search tries. `trials/dense` is the one that compresses nothing. A folder's `Manifest`
lists the files that Paring has written. Claiming a name in it fails if a file of the user's has that name.
"""

import shutil
import time
from filecmp import cmp
from pathlib import Path

from paring import migrations
from paring.errors import ParingError
from paring.records.searches import FORMAT, NAME, Search, Trial, best_of, measured, passes, read_search
from paring.run.storage.folder import REPORT_FILES, RunFolder
from paring.run.storage.records import Record, differences
from paring.system.files import replacing, write_json
from paring.system.manifest import Manifest


class TrialLog:
    """Keeps a search's folder, and its clock. If `path` holds the same search already, that one is continued.

    `search` is the content of `search.json`, whose seconds have been counted up to the time `counted_until`.
    `command` is what the user types to continue the search.

    `record` holds the search's settings. When a search is continued, `record` is changed in place: it gets the number
    of threads that the search began with, and the name of its private file. That file holds the settings which are
    passed to the user's own code, and which `search.json` leaves out.
    """

    def __init__(self, record: Record, path: Path, command: str) -> None:
        self.path = path
        self.counted_until = time.time()
        self.dense = RunFolder(path / "trials" / "dense")
        self.best = RunFolder(path / "best")
        settings = record.config.search
        self.search = self._earlier_search(record) or Search(
            format=FORMAT,
            goal=settings.goal,
            max_drop=0,
            minutes=0,
            command=command,
            record=record.stored(),
            status="running",
            seconds=0.0,
            trials=[],
            test_scorings=0,
        )
        # These three may change when a search is continued. A `max_drop` of 0 stands in until the default is known.
        self.search.update({"max_drop": settings.max_drop or 0, "minutes": settings.minutes, "command": command})
        migrations.adopt_search(path, self.search)  # gives a manifest to a folder of an earlier release
        Manifest(path).claim(REPORT_FILES, advice="set hydra.run.dir")
        record.private = self.search["record"].get("private") or record.private
        record.write_private_file()
        self.search["record"] = record.stored()

    def _earlier_search(self, record: Record) -> Search | None:
        """Return the search to go on with, if the folder has one. Refuse a folder that holds anything else."""
        if not (self.path / NAME).exists():
            for name in ("best", "trials", "run.json", "report.html"):
                if (self.path / name).exists():
                    raise ParingError(f"{self.path} has a {name}, which a search would overwrite; set hydra.run.dir")
            return None
        search = read_search(self.path / NAME)
        earlier = Record.from_stored(search["record"])
        goal = record.config.search.goal
        changed = differences(earlier.config_comparable_to(record), record.config) + record.changed_files(earlier)
        changed += record.changed_code_or_secrets(
            earlier
        )  # the user's code, and values that are stored only as digests
        if search["goal"] != goal:
            changed.append(f"  search.goal: {search['goal']} -> {goal}")
        if changed and not search["trials"] and not self.dense.checkpoint.exists():
            return None  # the other search has done no work yet, so it can be replaced
        if changed:
            lines = "\n".join(changed)
            raise ParingError(
                f"{self.path} holds a search with other settings:\n{lines}\n"
                f"Choose another hydra.run.dir, or go on with: {search['command']}"
            )
        record.threads = earlier.threads  # other threads would sum in another order, and give another baseline
        return search

    def folder(self, trial: Trial) -> RunFolder:
        return RunFolder(self.path / "trials" / f"{trial['number']:03}")

    @property
    def seconds_left(self) -> float:
        """The seconds that the search still has."""
        return 60 * self.search["minutes"] - self.search["seconds"] - (time.time() - self.counted_until)

    def save(self) -> None:
        """Add the time since the last save to the search's seconds, and write `search.json`."""
        now = time.time()
        if "dense" in self.search:  # the time counts from when the dense model is ready
            self.search["seconds"] += now - self.counted_until
        self.counted_until = now
        write_json(self.path / NAME, self.search)

    def _clear_best(self, manifest: Manifest) -> None:
        """Remove the files of an earlier winner. Whatever else the user keeps there stays."""
        self.search.pop("best", None)
        self.save()
        trial_checkpoints = (self.folder(trial).best for trial in measured(self.search))
        best_epoch_checkpoint = self.best.best  # the file `best/checkpoints/best.ckpt`
        # That file is Paring's only if it is a copy of some trial's.
        if best_epoch_checkpoint.exists() and any(
            path.exists() and cmp(path, best_epoch_checkpoint, shallow=False) for path in trial_checkpoints
        ):
            best_epoch_checkpoint.unlink()
        self.best.summary.unlink(missing_ok=True)
        self.best.checkpoint.unlink(missing_ok=True)
        self.best.remove_blocks()
        manifest.remove(manifest.digests)  # all the files that the manifest lists as Paring's

    def _copy_to_best(self, winner: RunFolder) -> None:
        """Replace Paring's files in `best/` with copies of those in the winning trial's folder."""
        manifest = Manifest(self.best.path)
        names = winner.manifest().owned()
        manifest.claim(names, advice="move it, and go on with the search")
        self._clear_best(manifest)
        # The record, the checkpoints and a language model's saved blocks are not in the manifest.
        unlisted = [path for path in (winner.record_file, winner.best, winner.checkpoint) if path.exists()]
        for path in (*(winner.path / name for name in names), *unlisted, *winner.blocks.glob("*")):
            with path.open("rb") as source, replacing(self.best.path / path.relative_to(winner.path)) as stream:
                shutil.copyfileobj(source, stream)
        Manifest(self.best.path).adopt(names)  # the copies count as Paring's from now on

    def keep_best(self) -> None:
        """Copy the best trial's files into `best/`, unless they are there, and note that trial in `search.json`."""
        best = best_of(self.search)
        if best is None:
            return
        # A `best/` from an earlier release has no manifest. Its files count as Paring's if they equal some trial's.
        migrations.adopt_best(self.best.path, [self.folder(trial).path for trial in measured(self.search)])
        # Copy if another trial is the best now, or if `best/` holds neither a checkpoint, saved blocks nor a summary.
        if self.search.get("best") != best["number"] or not (self.best.has_progress or self.best.summary.exists()):
            self._copy_to_best(self.folder(best))
        self.search.update({"best": best["number"], "met": passes(self.search, best)})
        self.save()
