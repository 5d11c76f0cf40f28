"""Recording the git commit, the libraries' versions and the machine that a run used."""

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
    """Return the git commit that `folder` is at, marked if it has changes, or None."""
    # Excluding every tag makes `describe` give the commit's full hash, with "-dirty" added if there are changes.
    command = ["git", "-C", str(folder), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None


def environment(threads: int, device: str) -> Environment:
    """Describe the libraries and the machine.

    `git_commit` is the commit of the working folder. If that is in no repository, it is the commit of Paring's
    checkout.
    """
    # A target is a runtime that Paring exports for. These are the packages that write and run its files.
    target_packages = (name for target in TARGETS.values() for name in (*target.written_with, *target.packages))
    versions = {"paring": __version__, "python": platform.python_version()}
    for name in (*_LIBRARIES, *target_packages):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    commit = _commit(Path.cwd())
    if not commit and (ROOT / ".git").exists():
        commit = _commit(ROOT)
    return {
        "git_commit": commit,
        "versions": versions,
        "machine": platform.machine(),
        "threads": threads,
        "device": device,
    }
