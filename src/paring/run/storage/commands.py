"""The command lines that a run prints for its user to type. An override is a `key=value` word on such a line."""

import os
import shlex
from pathlib import Path

from paring.config.code_keys import code_keys
from paring.config.nested import KeyPath, leaves, value_at
from paring.config.words import Overrides, path_override
from paring.errors import ParingError
from paring.reports.redaction import REDACTED, redact
from paring.run.storage.records import Record
from paring.system.files import PlainData

CALL_AGAIN = "call paring.compress again, with out={!r}"
Repeats = dict[KeyPath, str]
"""Maps the path of each value that the user must give again on resume to the override that a message shows for it."""


def paths_to_repeat(config: PlainData) -> Repeats:
    """Return the values that the user must give again to resume a run with this stored config.

    Those are the names of code to import, which a file must never supply, and credentials, which are not stored. The
    override shows `...` for a credential, and for code that is named inside a list.
    """
    shown = {}
    # `code_keys` maps the path of each key that names code to those names, as in ("model", "_target_"): ["my.Net"].
    # The flag `model.trust_remote_code` counts as such a key if it is True. Its only "name" is the text "true".
    for path, (first_name, *_) in code_keys(config).items():
        is_name_or_flag = value_at(config, path) in (first_name, True)  # any other value is a list with code inside
        shown[path] = first_name if is_name_or_flag else "..."
    if config.get("plugins"):
        shown[("plugins",)] = f"[{','.join(config['plugins'])}]"
    shown |= {path: "..." for path, value in leaves(config) if REDACTED in repr(value)}
    return {path: f"{'.'.join(path)}={value}" for path, value in shown.items()}


def require_supplied(missing: Overrides) -> None:
    """Refuse to go on if any overrides are `missing`. They name code or credentials, which the user must give."""
    if missing:
        raise ParingError(
            f"a stored run never supplies code to import, or credentials. If you trust it, add: {' '.join(missing)}"
        )


def resume_command(record: Record, folder: Path) -> str:
    """Return what to type to go on with the run in `folder`."""
    if record.config.model.kind == "given":  # the model was passed in Python, so no command line can resume the run
        return CALL_AGAIN.format(str(folder))
    repeats = list(paths_to_repeat(redact(record.config)).values())
    trainer = record.config.trainer
    if trainer.num_nodes > 1 or "SLURM_STEP_NUM_TASKS" in os.environ:  # Slurm's `srun` sets this variable
        for key in ("num_nodes", "devices"):
            if trainer[key] != 1:
                repeats.append(f"trainer.{key}={trainer[key]}".replace(" ", ""))  # a list prints with spaces
    # The user's code may be in the folder of their configs, so keep the flag `--config-dir` and its value.
    flags = record.flags[:2] if repeats and record.flags[:1] == ["--config-dir"] else []
    return shlex.join(["paring", record.command, *flags, path_override("resume", folder), *repeats])
