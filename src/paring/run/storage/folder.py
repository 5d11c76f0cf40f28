"""A run's folder: its files, and the rules that keep one run from spoiling another.

A `Record` holds a run's config and how it was started, and is stored as `run.json`. A target is a runtime that a model
is exported for. The manifest lists the files that Paring has written, and to claim a name in it fails if a file of the
user's has that name.
"""

import re
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

import yaml
from filelock import FileLock, Timeout

from paring import migrations
from paring.config.plugins import movable_keys, target_of
from paring.errors import ParingError
from paring.plugins.registry import TARGETS
from paring.plugins.target import Target
from paring.records.reading import read_record
from paring.records.summaries import BLOCKS, Summary
from paring.reports.terminal import say
from paring.run.storage.records import FORMAT, Record, differences
from paring.system.files import read_mapping, write_json, write_text
from paring.system.manifest import Manifest

WEIGHTS = "model.safetensors"
REPORT_FILES = ("report.html", "results.csv", "sensitivity.csv")
LOG = "output.txt"
"""What a sweep's job or a search's trial has printed."""
_TEXT_FILES = ("config.yaml", "failure.txt")
PLANS = "plan_*s.json"
"""The plans that choose each layer's bits, and the blocks to remove."""
_FINDINGS = ("sensitivity*.json", "plan.json", PLANS)  # the sensitivity tables and the plans that methods work out
_RESULTS_AND_CHECKPOINTS = ("summary.json", "checkpoints/last.ckpt", "checkpoints/best.ckpt", "checkpoints/blocks")
TOKENIZER_FILES = "tokenizer*.json"
# Matches what a language model's run saves in `checkpoints/blocks`, such as `3.safetensors` for its block 3.
_BLOCK_FILE = r"(\d+|outside)\.safetensors|source\.json"
LOCK_SECONDS = 20  # how long to wait for a folder's lock, since a pre-empted job may still be saving


def _remove_leftovers(folder: Path) -> None:
    """Delete the files that a killed run had begun to write."""
    suffixes = {"json", "yaml", "ckpt", "safetensors", "html", "csv", "png", "txt"}
    suffixes |= {Path(target.file_name).suffix[1:] for target in TARGETS.values()}
    for path in (*folder.glob(".*.partial"), *folder.glob("checkpoints/**/.*.partial")):
        # Such a file is called `.NAME.SUFFIX.NUMBER.partial`, as in `.summary.json.123.partial`.
        found = re.fullmatch(r"\.[\w.-]+\.(?P<suffix>\w+)\.[0-9]+\.partial", path.name)
        if found and found["suffix"] in suffixes:
            path.unlink()


def folder_around(path: Path) -> Path:
    """Return the run's folder, given that folder, a file in it, or a file in its `checkpoints`."""
    if path.is_dir():
        return path
    return path.parent.parent if path.parent.name == "checkpoints" else path.parent


def model_files(targets: Iterable[Target]) -> list[str]:
    """Return the file names that a model may be saved under: `WEIGHTS` for PyTorch, and those of these targets.

    A target's name for a folder, which has no suffix, is left out. So is a name with a wildcard.
    """
    names = (name for target in targets for name in (target.file_name, *target.other_files))
    single_files = (name for name in names if Path(name).suffix and "*" not in name)
    return list(dict.fromkeys([WEIGHTS, *single_files]))


@contextmanager
def locked(folder: Path, waiting: str, timeout: float = -1) -> Iterator[None]:
    """Create `folder` and hold its lock, which the system frees if the process dies.

    If another process has the lock, say `waiting` and wait for up to `timeout` seconds; -1 means no limit. Once the
    lock is held, files that a killed run left half written are deleted.
    """
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            say(waiting)
            lock.acquire(timeout=timeout)
    except Timeout:
        raise ParingError(f"another process is running in {folder}") from None
    except OSError as error:
        raise ParingError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        _remove_leftovers(folder)
        yield
    finally:
        lock.release()


def changes(earlier: Record, record: Record) -> list[str]:
    """Return a line for each difference that makes `record` a different run from `earlier`."""
    # These paths may differ, since the data is recognised by its fingerprint, and an earlier step by its digest.
    movable = movable_keys(record.config) if record.config.resume else ()
    if record.step and earlier.step:  # both are later steps of a chain of runs, so `start` names the step before
        movable += ("start",)
    changed = differences(earlier.config_comparable_to(record), record.config, ignored=movable)
    if earlier.command != record.command:
        changed.append(f"  command: {earlier.command} -> {record.command}")
    if not record.config.resume:
        # "Unseen" is what a stored config does not show: the user's code, and redacted values.
        changed += record.changed_files(earlier) + record.changed_code_or_secrets(earlier)
    return changed


class RunFolder:
    """Knows the paths in a run's folder, and claims the folder for one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "run.json"
        self.summary = path / "summary.json"
        self.checkpoint = path / "checkpoints/last.ckpt"
        self.best = path / "checkpoints/best.ckpt"
        self.blocks = path / "checkpoints/blocks"
        self.failure = path / "failure.txt"

    @property
    def has_progress(self) -> bool:
        """Whether the folder holds work that a run can resume from."""
        return self.checkpoint.exists() or self.blocks.exists()

    def remove_blocks(self) -> None:
        """Delete what a language model's run has saved block by block, and leave any other file there."""
        for path in self.blocks.glob("*"):
            if re.fullmatch(_BLOCK_FILE, path.name):
                path.unlink()
        with suppress(OSError):  # the folder is missing, or is not empty
            self.blocks.rmdir()

    def record(self) -> Record | None:
        """Read the record of the run that is here, if there is one."""
        if not self.record_file.is_file():
            return None
        return Record.from_stored(read_record(self.record_file, FORMAT))

    def read_summary(self) -> Summary:
        """Return the run's summary, which is empty unless the run has finished."""
        return cast(Summary, read_mapping(self.summary) if self.summary.is_file() else {})

    def _matching(self, patterns: Iterable[str]) -> list[str]:
        """Return the files that match these globs, relative to the folder."""
        return [path.relative_to(self.path).as_posix() for pattern in patterns for path in self.path.glob(pattern)]

    def manifest(self) -> Manifest:
        """Return the folder's manifest, which lists the files that Paring has written and so may overwrite.

        A run from an earlier release may have none. One is then written, which lists the files of that run.
        """
        manifest = Manifest(self.path)
        record = None if manifest.path.exists() else self.record()
        if record:
            manifest.adopt(
                self._matching((*_TEXT_FILES, *_FINDINGS, *migrations.written_by_run(self.path, record.config)))
            )
        return manifest

    def _claim_names(self, record: Record) -> None:
        """Claim the names of the files that the run will write, so that a user's file in the way is refused early."""
        target = target_of(record.config)
        patterns = [*_FINDINGS, *target.other_files]
        if record.config.data.kind == "table":
            patterns.append(TOKENIZER_FILES)
        if not (self.path / target.file_name).is_dir():
            patterns.append(target.file_name)
        results = [*model_files([target]), *REPORT_FILES, "history.json", BLOCKS]  # `BLOCKS` holds test scores
        self.manifest().claim([*results, *_TEXT_FILES, *self._matching(patterns)], "move it, or set hydra.run.dir")

    def _continue_earlier_run(self, record: Record) -> None:
        """If the folder holds the same run, copy its id, group, private file and threads into `record`.

        The private file holds the settings that are left out of the stored record. If the folder holds the results or
        the progress of a different run, refuse to overwrite them.
        """
        earlier = self.record()
        if earlier is None:
            if names := self._matching(_RESULTS_AND_CHECKPOINTS):
                raise ParingError(f"{self.path} has a {names[0]}, which a run would overwrite; set hydra.run.dir")
            return
        record.follow_defaults_of(earlier)  # a default that has changed between releases is no difference
        changed = changes(earlier, record)
        if not changed:
            record.run_id = earlier.run_id
            record.group = earlier.group
            record.private = earlier.private or record.private
            record.threads = record.config.threads or earlier.threads  # the number of threads affects rounding
        elif self.summary.exists() or self.has_progress or any(self.path.glob("sensitivity*.json")):
            lines = "\n".join(changed)
            folder_setting = "`out`" if record.config.model.kind == "given" else "hydra.run.dir or hydra.sweep.dir"
            raise ParingError(
                f"{self.path} holds a run with other settings, which will not be overwritten:\n"
                f"{lines}\nChoose another {folder_setting}."
            )

    @contextmanager
    def claimed(self, record: Record) -> Iterator[None]:
        """Lock the folder for the run of `record`, and write that record unless the run has finished.

        If the folder holds the same run already, `record` is changed in place to continue it.
        """
        with locked(self.path, f"Waiting for another process to leave {self.path}", LOCK_SECONDS):
            self._continue_earlier_run(record)
            if not self.summary.exists():
                self._claim_names(record)
                record.run_id = record.run_id or f"{time.strftime('%m%d')}{secrets.token_hex(4)}"
                record.write_private_file()  # saves, outside this folder, the text that `stored` redacts
                stored = record.stored()
                write_json(self.record_file, stored)
                write_text(self.path / "config.yaml", yaml.safe_dump(stored["config"], allow_unicode=True))
                self.manifest().remove([self.failure.name])
            yield
