"""A search's folder: `search.json`, a folder for each trial, and `best/`."""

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
    """It goes on from a search that is in `path`, if that is the same one."""

    def __init__(self, record: Record, path: Path, command: str) -> None:
        self.path, self.mark = path, time.time()
        self.dense, self.best = RunFolder(path / "trials" / "dense"), RunFolder(path / "best")
        settings = record.config.search
        self.search = self._earlier(record) or Search(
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
        self.search.update({"max_drop": settings.max_drop or 0, "minutes": settings.minutes, "command": command})
        migrations.adopt_search(path, self.search)
        Manifest(path).claim(REPORT_FILES, "set hydra.run.dir")
        record.private = self.search["record"].get("private") or record.private
        record.keep_private()
        self.search["record"] = {**record.stored(), "threads": self.search["record"]["threads"]}

    def _earlier(self, record: Record) -> Search | None:
        if not (self.path / NAME).exists():
            for name in (n for n in ("best", "trials", "run.json", "report.html") if (self.path / n).exists()):
                raise ParingError(f"{self.path} has a {name}, which a search would overwrite; set hydra.run.dir")
            return None
        search = read_search(self.path / NAME)
        earlier, goal = Record.from_stored(search["record"]), record.config.search.goal
        changed = differences(earlier.config_beside(record), record.config) + record.changed_files(earlier)
        changed += record.changed_unseen(earlier) + [f"  search.goal: {search['goal']} -> {goal}"] * (
            search["goal"] != goal
        )
        if changed and not search["trials"] and not self.dense.checkpoint.exists():
            return None
        if changed:
            lines = "\n".join(changed)
            raise ParingError(
                f"{self.path} holds a search with other settings:\n{lines}\n"
                f"Choose another hydra.run.dir, or go on with: {search['command']}"
            )
        record.threads = earlier.threads  # with another number, the order of sums would give another baseline
        return search

    def folder(self, trial: Trial) -> RunFolder:
        return RunFolder(self.path / "trials" / f"{trial['number']:03}")

    @property
    def left(self) -> float:
        return 60 * self.search["minutes"] - self.search["seconds"] - (time.time() - self.mark)

    def save(self) -> None:
        now = time.time()
        self.search["seconds"] += (now - self.mark) * ("dense" in self.search)
        self.mark = now
        write_json(self.path / NAME, self.search)

    def keep_best(self) -> None:
        """Give `best/` the files of the best trial. Whatever else the user keeps there stays."""
        if (best := best_of(self.search)) is None:
            return
        migrations.adopt_best(self.best.path, [self.folder(trial).path for trial in measured(self.search)])
        manifest, trial = Manifest(self.best.path), self.folder(best)
        if self.search.get("best") != best["number"] or not (self.best.has_progress or self.best.summary.exists()):
            names = trial.manifest().owned()
            manifest.claim(names, "move it, and go on with the search")
            self.search.pop("best", None)
            self.save()
            copied = [self.folder(other).best for other in measured(self.search) if self.best.best.exists()]
            if any(path.exists() and cmp(path, self.best.best, False) for path in copied):
                self.best.best.unlink()
            for state in (self.best.summary, self.best.checkpoint):
                state.unlink(missing_ok=True)
            self.best.remove_blocks()
            manifest.remove(manifest.digests)
            states = (
                p for p in (trial.record_file, trial.best, trial.checkpoint, *trial.blocks.glob("*")) if p.exists()
            )
            for name in (*names, *(str(path.relative_to(trial.path)) for path in states)):
                with (trial.path / name).open("rb") as source, replacing(self.best.path / name) as stream:
                    shutil.copyfileobj(source, stream)
            Manifest(self.best.path).adopt(names)
        self.search.update({"best": best["number"], "met": passes(self.search, best)})
        self.save()
