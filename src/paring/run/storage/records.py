"""The record that identifies a run, and the comparison of two runs.

A run's "recipe" is the part of its config that decides the result. The other keys are "free": they may change when the
run is resumed. An override is a `key=value` word of the command line. To redact a value is to replace it with the mark
`REDACTED`, since it may be secret.
"""

import copy
import json
import secrets
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from paring import migrations
from paring.config.nested import combined, descendants
from paring.config.schema import Config
from paring.config.validation import validate
from paring.config.words import key_of, without
from paring.errors import ParingError, warn
from paring.reports.redaction import REDACTED, redact, secret_digest
from paring.run.storage.code_identity import code_of
from paring.run.storage.sharing import redacted_config, redacted_overrides, with_private_text, write_private_file
from paring.system.digests import Digests
from paring.system.files import PlainData

FORMAT = 1  # the version of the stored files' layout
_FREE_KEYS = ("logger", "resume", "threads", "cache_dir", "checkpoint.every_seconds", "checkpoint.every_steps",
              "export", "data.workers", "data.memory_mb", "data.download", "trainer.enable_progress_bar", "hydra",
              "sweeps", "trainer.log_every_n_steps", "sensitivity.memory_mb", "cache_mb", "accept_changes", "search",
              "share")  # fmt: skip


def is_free(key: str) -> bool:
    """Return whether `key` may change on resume, because it is no part of the recipe."""
    return any(key == free or key.startswith((f"{free}.", f"{free}/")) for free in _FREE_KEYS)


def flatten(config: PlainData) -> PlainData:
    """Return a config's values by dotted keys, such as `optim.lr`. Deeper mappings stay whole."""
    flat = {}
    for name, section in config.items():
        if isinstance(section, dict):
            flat.update({f"{name}.{key}": value for key, value in section.items()})
        else:
            flat[name] = section
    return flat


def _hidden_alike(new: Any, old: Any) -> Any:
    """Return `new`, or the redaction mark if `old` is redacted, so that the two compare as equal.

    This is needed because releases, and machines, differ in which values they redact.
    """
    return REDACTED if old == REDACTED else new


def differences(old: Config, new: Config, ignored: tuple[str, ...] = ()) -> list[str]:
    """Return one line for each key of the recipe that differs, except for the dotted keys in `ignored`."""
    redacted = redact(old)
    before = flatten(redacted)
    after = flatten(combined(redact(new), redacted, _hidden_alike))  # `combined` calls that on each pair of values
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    # If a group's `kind` has changed, only that is listed, and not the group's other keys.
    swapped_groups = tuple(key.removesuffix("kind") for key in changed if key.endswith(".kind"))
    lines = []
    for key in changed:
        follows_from_swap = key.startswith(swapped_groups) and not key.endswith(".kind")
        if not (is_free(key) or key in ignored or follows_from_swap):
            lines.append(
                f"  {key.removesuffix('.kind')}: {json.dumps(before.get(key))} -> {json.dumps(after.get(key))}"
            )
    return lines


# A model that was passed to `paring.compress` has digests in `Record.files`, under keys that start with these words.
# Each word has the line that reports a change.
_GIVEN_MODEL_MESSAGES = {
    "tensors": "  model: its weights have changed",
    "results": "  model: what it or its task computes has changed",
}


@dataclass
class Record:
    """Describes a run as it was asked for. It is stored, without credentials, in `run.json` and in each checkpoint."""

    command: str  # the subcommand, such as "train"
    config: Config
    overrides: list[str]
    flags: list[str] = field(default_factory=list)  # Hydra's flags, such as `--config-dir`, with their values
    choices: PlainData = field(default_factory=dict)
    """The option chosen in each config group."""
    run_id: str = ""
    group: str | None = None  # the W&B group
    name: str = ""
    """In a sweep, the values that set this job apart."""
    threads: int = 0
    files: Digests = field(default_factory=dict)
    """A hash of each file that the config names, and digests of any model that was passed to `paring.compress`."""
    code: Digests = field(default_factory=dict)
    """A digest of each module of the user's that the config leads to."""
    hidden: list[list[str]] = field(default_factory=list)
    """A pair [key, digest of its value] for each key of the recipe whose value is redacted."""
    data_state: str = ""
    """A digest of the data's files when a sweep's job started. If it is unchanged, the data need not be read again."""

    number_keys: list[list[str]] = field(default_factory=list)
    """The paths of the config's keys that are whole numbers, which JSON turns into text."""

    private: str = ""
    """The name of a private file in the cache. It holds the texts that the config passes to the user's own code.

    Those may be secret whatever their keys are called, so the stored record leaves them out.
    """
    first_defaults: bool = False
    """Whether the run began under Paring's first release, whose defaults it then keeps."""
    step: int = 0
    """In a chain of runs, as with `steps=[...]`, how many runs came before this one."""
    from_dense: list[str] = field(default_factory=list)
    """In such a chain, the redacted overrides that repeat every run up to this one, starting from the dense model."""

    @property
    def hidden_values(self) -> Digests:
        """Return the digests of the redacted values that tell this run from another.

        Those under `data` are left out, so that the data's credentials may be renewed. A real change of the data shows
        in its fingerprint.
        """
        return {key: digest for key, digest in self.hidden if not key.startswith("data.")}

    def _recipe_overrides(self) -> list[str]:
        return sorted(word for word in self.overrides if not is_free(key_of(word)))

    def follow_defaults_of(self, earlier: "Record") -> None:
        """Change this config to the defaults that `earlier` began with, if this repeats or resumes that run."""
        if self._recipe_overrides() != earlier._recipe_overrides() and not self.config.resume:
            return
        self.first_defaults = earlier.first_defaults
        migrations.keep_former_defaults(self.config, earlier.config, first=self.first_defaults)

    def identify(self) -> None:
        """Fill in the fields that identify what the stored config does not show: code and redacted values."""
        self.code = code_of(self.config)
        # `descendants` yields each value that is nested in the config, with its path of keys.
        dicts = ((path, node) for path, node in descendants(self.config) if isinstance(node, dict))
        self.number_keys = [[*path, str(key)] for path, node in dicts for key in node if isinstance(key, int)]
        redacted = redacted_config(self.config)
        shown = flatten(redacted)
        self.hidden = [
            [key, secret_digest(value)]
            for key, value in flatten(self.config).items()
            if value != shown[key] and not is_free(key)
        ]
        without_credentials = redact(self.config)
        if redacted != without_credentials:  # text for the user's code was hidden too, and goes into a private file
            self.private = self.private or secrets.token_hex(8)

    def config_comparable_to(self, other: "Record") -> Config:
        """Return this stored config, filled in with today's defaults so that it can be compared with `other`'s.

        It takes the plug-ins of `other`, so nothing that a stored file names is imported.
        """
        try:
            task = migrations.task_comparable_to(self.config.task, other.config.task)
            return validate(self.config.changed(plugins=other.config.plugins, task=task))
        except ParingError:  # it has a method that is not registered here, so the two differ in any case
            return self.config

    def changed_code_or_secrets(self, earlier: "Record") -> list[str]:
        """Return a line for each module of the user's, and each redacted value, that has changed since `earlier`.

        With `accept_changes`, warn of them instead and return no line.
        """
        before = earlier.code | dict(earlier.hidden)
        now = self.code | self.hidden_values
        # A name that `earlier` has no digest for counts as unchanged.
        changed = [f"  {name}: it has changed" for name, digest in now.items() if before.get(name, digest) != digest]
        if changed and self.config.accept_changes:
            warn("going on, as accept_changes asks, although:\n" + "\n".join(changed))
            return []
        return changed

    def changed_files(self, earlier: "Record") -> list[str]:
        """Return a line for each file, or model passed to `paring.compress`, that has changed since `earlier`."""
        # A key that `earlier` has no digest for counts as unchanged.
        changed = (key for key, digest in self.files.items() if earlier.files.get(key, digest) != digest)
        return [_GIVEN_MODEL_MESSAGES.get(key.split()[0], f"  {key}: the file has changed") for key in changed]

    def stored(self) -> PlainData:
        """Return the record as files hold it, without credentials or private text."""
        return {
            "format": FORMAT,
            **redact(vars(self)),
            "config": redacted_config(self.config),
            "overrides": redacted_overrides(self.overrides, self.config),
        }

    def write_private_file(self) -> None:
        """Save the text that `stored` leaves out, in a private file in the cache."""
        write_private_file(self.config, self.overrides, self.private)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Record":
        """Rebuild a record from what `stored` returned, in this release or an earlier one.

        Redacted text is restored from the private file, if this machine has that file.
        """
        values = with_private_text(stored)
        record = cls(**{name: value for name, value in values.items() if name in cls.__dataclass_fields__})
        if isinstance(record.config, dict):  # nothing has checked the stored value's type
            record.config = Config(copy.deepcopy(record.config))
            record._restore_number_keys()
            migrations.upgrade_record(record)
        return record

    def _restore_number_keys(self) -> None:
        """Turn the config's keys that are listed in `number_keys` back into whole numbers."""
        for path, node in descendants(self.config):
            if isinstance(node, dict):
                for key in list(node):  # every key is put back, so that their order stays
                    node[int(key) if [*path, str(key)] in self.number_keys else key] = node.pop(key)

    def shell_command(self) -> str:
        """Return the redacted command, or call of `paring.compress`, that repeats this run."""
        words = self.from_dense or redacted_overrides(self.overrides, self.config)
        if self.config.model.kind == "given":
            overrides = shlex.join(without(words, "model", "data"))
            return f"paring.compress(model, data, {overrides!r})"
        return shlex.join(["paring", self.command, *self.flags, *words])
