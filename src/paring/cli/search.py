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

_NEVER_STORED = re.compile(
    rf"_target_|trust_remote_code|decode|task\.loss|task=\{{|^[+~]*(plugins|hydra)|\$\{{|{re.escape(REDACTED)}"
)


def _names_code(override: str) -> bool:
    """Return whether an override may name code. Besides the keys that always do, a method's `score` may."""
    key = key_of(override)
    value = value_of(override)
    scored = key.partition(".")[0] in METHODS and (key.endswith(".score") or "score" in value)
    return bool(_NEVER_STORED.search(override) or (scored and names_code("score", value)))


def _stored_overrides(folder: Path, typed: Overrides) -> list[str]:
    """Return a stored search's overrides for the keys that are not `typed`. They never supply code or credentials."""
    if not (folder / NAME).is_file():
        raise ParingError(f"resume={folder} is not a search's folder")
    given = set(map(key_of, typed))
    stored = Record.from_stored(read_search(folder / NAME)["record"]).overrides
    return [word for word in map(str, stored) if key_of(word) not in given and not _names_code(word)]


def search_command(args: argparse.Namespace) -> None:
    """Start or resume the search that the command line asks for, or print its config."""
    typed = {key_of(word): value_of(word).strip("'\"") for word in args.overrides}
    words = without(args.overrides, "resume")
    if typed.get("resume", "null") != "null":
        folder = absolute_path(typed["resume"])
        words = [*_stored_overrides(folder, words), *without(words, "hydra.run.dir")]
        words.append(path_override("hydra.run.dir", folder))
    for key in ("sweeps", "steps"):
        if key in typed:
            raise ParingError(f"a search chooses its own trials, so it takes no {key}=")
    request = Request("search", words, args.config_dir, args.config_name)
    if args.cfg:
        with hydra_for(request) as hydra:
            show_config(hydra, request, args.cfg, resolve=args.resolve)
    else:
        run_search(request)
