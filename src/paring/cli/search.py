"""`paring search`, which starts or resumes a search for the fastest or smallest model within an allowed loss.

Overrides are the KEY=VALUE words of the command line. A search stores them, so that `resume=FOLDER` can repeat them.
"""

import argparse
import re
from pathlib import Path

from paring.config.code_keys import names_code
from paring.config.words import Overrides, key_of, path_override, value_of, without
from paring.errors import ParingError
from paring.plugins.registry import METHODS
from paring.recipes.composition import Request, show_config
from paring.records.searches import NAME as SEARCH_FILE
from paring.records.searches import read_search
from paring.reports.redaction import REDACTED
from paring.run.storage.records import Record
from paring.search.launch import run_search
from paring.system.files import absolute_path

# Matches the overrides that are never taken from a stored search.
_UNTRUSTED = re.compile(
    rf"""
    _target_ | decode | task\.loss  # keys whose value is code to import
    | trust_remote_code             # lets a model run code of its own
    | task=\{{                      # the whole section as a dict, which may hold such keys
    | ^[+~]*(plugins|hydra)         # modules to import, or a key of Hydra's, also if it is added or removed
    | \$\{{                         # an interpolation
    | {re.escape(REDACTED)}         # what was stored in place of a credential
    """,
    re.VERBOSE,
)


def _is_untrusted(override: str) -> bool:
    """Return whether a stored override must be left out, mostly because it may name code to import.

    Besides the keys that always name code, a method's `score` does so if its value is an import path.
    """
    key = key_of(override)
    value = value_of(override)
    # A score is set either as `prune.score=my.function`, or within a dict, as `prune={score: my.function}`.
    sets_score = key.partition(".")[0] in METHODS and (key.endswith(".score") or "score" in value)
    return bool(_UNTRUSTED.search(override) or (sets_score and names_code("score", value)))


def _overrides_to_resume(folder: Path, typed: Overrides) -> list[str]:
    """Return the overrides that resume the search in `folder`: its stored ones, and those that the user has `typed`.

    For a key that is in both, the typed one counts. Stored overrides that name code or held credentials are left out,
    since a stored file must not supply those.
    """
    if not (folder / SEARCH_FILE).is_file():
        raise ParingError(f"resume={folder} is not a search's folder")
    stored = Record.from_stored(read_search(folder / SEARCH_FILE)["record"]).overrides
    kept = (word for word in map(str, stored) if key_of(word) not in map(key_of, typed) and not _is_untrusted(word))
    # `hydra.run.dir` is where the search writes, which must be the folder that it resumes.
    return [*kept, *without(typed, "hydra.run.dir"), path_override("hydra.run.dir", folder)]


def search_command(args: argparse.Namespace) -> None:
    """Start or resume the search that the command line asks for, or print its config."""
    request = Request("search", args.overrides, args.config_dir, args.config_name)
    for key in ("sweeps", "steps"):
        if key in request.typed:
            raise ParingError(f"a search chooses its own trials, so it takes no {key}=")
    resume = request.typed.get("resume", "null").strip("'\"")  # values are still text here, and may be quoted
    request.overrides = without(request.overrides, "resume")
    if resume != "null":
        request.overrides = _overrides_to_resume(absolute_path(resume), request.overrides)
    if args.cfg:  # `--cfg` asks only to see the config
        show_config(request, args.cfg, resolve=args.resolve)
    else:
        run_search(request)
