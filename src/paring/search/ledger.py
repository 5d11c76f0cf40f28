"""A search's folder: `search.json`, a folder for each trial, and `best/`."""

import shutil
import time
from pathlib import Path

from paring.errors import ParingError
from paring.files import write_json
from paring.pipeline.trials import RESULT
from paring.runs.folder import RunFolder
from paring.runs.ownership import require_own
from paring.runs.records import Record, differences
from paring.search_files import FORMAT, NAME, Search, Trial, best_of, passes, read_search


class Ledger:
    """It goes on from a search that is in `path`, if that is the same one."""

    def __init__(self, record: Record, path: Path, command: str) -> None:
        self.path, self.mark = path, time.time()
        self.dense, self.best = RunFolder(path / "trials" / "dense"), RunFolder(path / "best")
        settings = record.config["search"]
        self.search = self._earlier(record) or Search(
            format=FORMAT,
            goal=settings["goal"],
            max_drop=0,
            minutes=0,
            command=command,
            record=record.stored(),
            status="running",
            seconds=0.0,
            trials=[],
            test_scorings=0,
        )
        self.search.update({"max_drop": settings["max_drop"], "minutes": settings["minutes"], "command": command})

    def _earlier(self, record: Record) -> Search | None:
        require_own([self.path / "report.html", self.path / "results.csv"], "set hydra.run.dir")
        if not (self.path / NAME).exists():
            for name in (n for n in ("best", "trials", "run.json", "report.html") if (self.path / n).exists()):
                raise ParingError(f"{self.path} has a {name}, which a search would overwrite; set hydra.run.dir")
            return None
        search = read_search(self.path / NAME)
        earlier, goal = Record.from_stored(search["record"]), record.config["search"]["goal"]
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
        """Make `best/` a copy of the best trial."""
        if (best := best_of(self.search)) is None:
            return
        fresh, stale = self.path / ".best.new", self.path / ".best.old"
        if self.search.get("best") != best["number"] or not self.best.path.exists():
            for leftover in (fresh, stale):
                shutil.rmtree(leftover, ignore_errors=True)
            shutil.copytree(self.folder(best).path, fresh, ignore=shutil.ignore_patterns(RESULT, ".lock", "output.txt"))
            if self.best.path.exists():
                self.best.path.rename(stale)
            fresh.rename(self.best.path)
            shutil.rmtree(stale, ignore_errors=True)
        self.search.update({"best": best["number"], "met": passes(self.search, best)})
        self.save()
