"""The command lines that a run prints for its user to type."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from paring.config.code_keys import code_keys
from paring.config.words import path_override
from paring.reports.redaction import REDACTED, redact
from paring.run.storage.records import Record

CALL_AGAIN = "call paring.compress again, with out={!r}"


def paths_to_repeat(config: Mapping[str, Any]) -> dict[tuple[str, ...], str]:
    """What a file must not supply, with the text to show for it: code to import, and credentials, which it lacks."""

    def hidden(values: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        for key, inner in values.items() if isinstance(values, Mapping) else ():
            yield from hidden(inner, (*path, key))
        if not isinstance(values, Mapping) and REDACTED in repr(values):
            yield path

    code = {
        path: names[0] if value_at(config, path) in (names[0], True) else "..."
        for path, names in code_keys(config).items()
    }
    if config.get("plugins"):
        code["plugins",] = f"[{','.join(config['plugins'])}]"
    return code | dict.fromkeys(hidden(config, ()), "...")


def value_at(values: Any, path: Sequence[str]) -> Any:
    for key in path:
        values = values.get(key) if isinstance(values, Mapping) else None
    return values


def keys_to_repeat(config: Mapping[str, Any]) -> list[str]:
    return [".".join(path) for path in paths_to_repeat(config)]


def resume_command(record: Record, folder: Path) -> str:
    if record.config["model"]["kind"] == "given":
        return CALL_AGAIN.format(str(folder))
    repeats = [f"{'.'.join(path)}={shown}" for path, shown in paths_to_repeat(redact(record.config)).items()]
    if (trainer := record.config["trainer"])["num_nodes"] > 1 or "SLURM_STEP_NUM_TASKS" in os.environ:
        repeats += [
            f"trainer.{key}={trainer[key]}".replace(" ", "") for key in ("num_nodes", "devices") if trainer[key] != 1
        ]
    flags = record.flags[:2] if repeats and record.flags[:1] == ["--config-dir"] else []  # the code may lie there
    return shlex.join(["paring", record.command, *flags, path_override("resume", folder), *repeats])
