"""The code and the libraries that a run used."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from paring import __version__
from paring.config.defaults import ROOT
from paring.plugins.registry import TARGETS
from paring.records.summaries import Environment

_LIBRARIES = ("torch", "torchvision", "lightning", "hydra-core", "wandb")


def _commit(folder: Path) -> str | None:
    command = ["git", "-C", str(folder), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None


def environment(threads: int, device: str | None = None) -> Environment:
    """`git_commit` is that of the working folder, or else of Paring's checkout."""
    versions = {}
    for name in (
        *_LIBRARIES,
        *(name for target in TARGETS.values() for name in (*target.written_with, *target.packages)),
    ):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    found: Environment = {
        "git_commit": _commit(Path.cwd()) or (_commit(ROOT) if (ROOT / ".git").exists() else None),
        "versions": {"paring": __version__, "python": platform.python_version(), **versions},
        "machine": platform.machine(),
        "threads": threads,
    }
    return found if device is None else {**found, "device": device}
