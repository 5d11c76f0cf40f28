"""`paring search`."""

import argparse
import re
from pathlib import Path

from paring.config.code_keys import names_code
from paring.config.words import Overrides, key_of, path_override, value_of, without
from paring.errors import ParingError
from paring.plugins.registry import METHODS
from paring.recipes.composition import Request, hydra_for, show_config
from paring.records.searches import NAME, read_search
from paring.reports.redaction import REDACTED
from paring.run.storage.records import Record
from paring.search.launch import run_search
from paring.system.files import absolute_path

# Matches the overrides that are never taken from a stored search: those that name code, set a key of Hydra's, hold an
# interpolation, or have been redacted.
_UNTRUSTED = re.compile(
    rf"_target_|trust_remote_code|decode|task\.loss|task=\{{|^[+~]*(plugins|hydra)|\$\{{|{re.escape(REDACTED)}"
)


def _is_untrusted(override: str) -> bool:
    """Return whether a stored override must be left out, mostly because it may name code to import.

    Besides the keys that always name code, a method's `score` does so if its value is an import path.
    """
    key = key_of(override)
    value = value_of(override)
    sets_score = key.partition(".")[0] in METHODS and (key.endswith(".score") or "score" in value)
    return bool(_UNTRUSTED.search(override) or (sets_score and names_code("score", value)))


def _stored_overrides(folder: Path, typed: Overrides) -> list[str]:
    """Return the overrides of the search in `folder`, for the keys that the user has not `typed` again.

    Overrides that name code or held credentials are left out, since a stored file must not supply those.
    """
    if not (folder / NAME).is_file():
        raise ParingError(f"resume={folder} is not a search's folder")
    typed_keys = set(map(key_of, typed))
    stored = Record.from_stored(read_search(folder / NAME)["record"]).overrides
    return [word for word in map(str, stored) if key_of(word) not in typed_keys and not _is_untrusted(word)]


def search_command(args: argparse.Namespace) -> None:
    """Start or resume the search that the command line asks for, or print its config."""
    typed = {key_of(word): value_of(word).strip("'\"") for word in args.overrides}
    overrides = without(args.overrides, "resume")
    if typed.get("resume", "null") != "null":
        folder = absolute_path(typed["resume"])
        overrides = [*_stored_overrides(folder, overrides), *without(overrides, "hydra.run.dir")]
        overrides.append(path_override("hydra.run.dir", folder))
    for key in ("sweeps", "steps"):
        if key in typed:
            raise ParingError(f"a search chooses its own trials, so it takes no {key}=")
    request = Request("search", overrides, args.config_dir, args.config_name)
    if args.cfg:
        with hydra_for(request) as hydra:
            show_config(hydra, request, args.cfg, resolve=args.resolve)
    else:
        run_search(request)
