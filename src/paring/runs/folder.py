"""A run's folder: its files, and the rules that keep one run from spoiling another."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from paring.config.language import is_language, movable_keys
from paring.errors import ParingError
from paring.files import read_mapping, require_format, write_json, write_text
from paring.runs.ownership import require_own
from paring.runs.records import FORMAT, Record, differences
from paring.runs.terminal import say
from paring.summaries import MODEL_FOLDER

_RECOGNISABLE = (
    "model.safetensors",
    "model.onnx",
    "model.packed.onnx",
    "report.html",
    "results.csv",
    "sensitivity.csv",
)
_OUTPUTS = (*_RECOGNISABLE, "summary.json", "config.yaml", "history.json", "sensitivity*.json", "plan.json",
            "plan_*s.json", "failure.txt", "checkpoints/last.ckpt", "checkpoints/best.ckpt",
            "checkpoints/blocks")  # fmt: skip
TOKENIZER_FILES = "tokenizer*.json"
_LOCK_SECONDS = 20  # a pre-empted job may still be saving


@contextmanager
def locked(folder: Path, waiting: str, timeout: float = -1) -> Iterator[None]:
    """Create `folder` and hold its lock, which the system frees if the process dies."""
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
        for leftover in (*folder.glob(".*.[0-9]*.partial"), *folder.glob("checkpoints/**/.*.[0-9]*.partial")):
            leftover.unlink()
        yield
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file, self.summary = path / "run.json", path / "summary.json"
        self.checkpoint = path / "checkpoints" / "last.ckpt"
        self.blocks = path / "checkpoints" / "blocks"
        self.failure = path / "failure.txt"

    @property
    def has_progress(self) -> bool:
        return self.checkpoint.exists() or self.blocks.exists()

    def record(self) -> Record | None:
        if not self.record_file.is_file():
            return None
        stored = read_mapping(self.record_file)
        require_format(stored.get("format"), FORMAT, self.record_file)
        return Record.from_stored(stored)

    def _continue(self, record: Record) -> None:
        """Take over the identity of the run that is here, if it is the same one."""
        earlier = self.record()
        if (
            is_language(record.config)
            and (self.path / MODEL_FOLDER).exists()
            and not ((earlier and self.has_progress) or self.summary.exists())
        ):
            raise ParingError(f"{self.path} has a {MODEL_FOLDER}, which a run would overwrite; set hydra.run.dir")
        if earlier is None:
            patterns = (*_OUTPUTS, *[TOKENIZER_FILES] * (record.config["data"]["kind"] == "table"))
            for found in (path for pattern in patterns for path in self.path.glob(pattern)):
                name = found.relative_to(self.path)
                raise ParingError(f"{self.path} has a {name}, which a run would overwrite; set hydra.run.dir")
            return
        if not self.summary.exists():
            require_own((self.path / name for name in _RECOGNISABLE), "move it, or set hydra.run.dir")
        record.follow_defaults_of(earlier)
        # The data is checked by its fingerprint, wherever it now lies.
        changed = differences(
            earlier.config_beside(record), record.config, movable_keys(record.config) * bool(record.config["resume"])
        )
        changed += [f"  command: {earlier.command} -> {record.command}"] * (earlier.command != record.command)
        changed += [] if record.config["resume"] else record.changed_files(earlier) + record.changed_unseen(earlier)
        if not changed:
            record.run_id, record.group = earlier.run_id, earlier.group
            record.threads = record.config["threads"] or earlier.threads  # the order of sums depends on it
        elif self.summary.exists() or self.has_progress or any(self.path.glob("sensitivity*.json")):
            raise ParingError(
                f"{self.path} holds a run with other settings, which will not be overwritten:\n"
                + "\n".join(changed)
                + "\nChoose another hydra.run.dir or hydra.sweep.dir."
            )

    @contextmanager
    def claimed(self, record: Record) -> Iterator[None]:
        """Hold the folder for `record`. An unfinished run with the same recipe is continued."""
        with locked(self.path, f"Waiting for another process to leave {self.path}", _LOCK_SECONDS):
            self._continue(record)
            if not self.summary.exists():
                record.run_id = record.run_id or f"{time.strftime('%m%d')}{secrets.token_hex(4)}"
                stored = record.stored()
                write_json(self.record_file, stored)
                write_text(self.path / "config.yaml", yaml.safe_dump(stored["config"], allow_unicode=True))
                self.failure.unlink(missing_ok=True)
            yield
