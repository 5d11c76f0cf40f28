"""The folder name of a job in a sweep.

The name has a readable part and a digest. For example, the overrides `prune=asp seed=1 optim.lr=0.1` give
`prune-asp_seed-1_lr-0.1_` and then six hexadecimal digits. A recipe is all the settings that decide a job's result.
"""

import hashlib
import re
from pathlib import Path

from paring.config.words import Overrides, key_of
from paring.reports.redaction import redact_override, secret_digest
from paring.run.storage.records import is_free
from paring.run.storage.sharing import redacted_overrides

_READABLE_LETTERS = 56  # the readable part is cut off at this length


def _distinguishing(overrides: Overrides) -> list[str]:
    """Return those overrides that tell one job from another, without any `+`."""
    words = (override.lstrip("+") for override in overrides)
    # A "free" key, such as `logger`, is no part of the recipe. But jobs may still differ in their export or threads.
    return [word for word in words if not is_free(key_of(word)) or key_of(word).startswith(("export.", "threads"))]


def _digest(overrides: Overrides) -> str:
    """Return a digest that tells recipes apart, and from which no secret among them can be guessed."""
    recipe = sorted(map(redact_override, overrides))
    secrets = sorted(override for override in overrides if redact_override(override) != override)
    if secrets:
        recipe.append(secret_digest(secrets))  # a hash that is too slow to guess them from
    return hashlib.sha256(ascii(recipe).encode()).hexdigest()[:6]


def job_folder_name(overrides: Overrides, sweep: str | None = None) -> str:
    """Return a folder name that is the same for the same recipe, whatever the job's place in the sweep.

    The name has no `=`, which Hydra cannot parse. If the folder `sweep` already holds this job, its name is kept.
    """
    digest = _digest(_distinguishing(overrides))
    earlier = [] if sweep is None else sorted(Path(sweep).glob(f"*_{digest}/run.json"))
    if earlier:
        return earlier[0].parent.name
    # The readable part has the last part of each key with its value. The keys of `prune`, `quant` and `seed` come
    # first, since False sorts before True. Paths are left out.
    shown = _distinguishing(redacted_overrides(overrides))
    shown.sort(key=lambda override: (not override.startswith(("prune", "quant", "seed")), override))
    words = [re.sub(r"^[^=]*\.", "", override) for override in shown if "/" not in override]  # optim.lr=1 becomes lr=1
    readable = "_".join(re.sub(r"[^\w.]+", "-", word, flags=re.ASCII).strip("-") for word in words)
    return f"{readable[:_READABLE_LETTERS]}_{digest}".lstrip("_.")
