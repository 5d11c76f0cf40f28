"""Refusing a key that the user has set and that would have no effect. Such a key is called idle.

`typed` always has the keys that the user has set. `IdleKeys` are pairs of some keys, or prefixes of keys, and the
reason why they are idle. The keys under `blocks` are for compressing a language model one block at a time.
"""

from paring.config.defaults import defaults_of
from paring.config.plugins import goes_by_blocks, target_of, task_of
from paring.config.schema import Config
from paring.config.words import TypedKeys
from paring.errors import ParingError
from paring.plugins.needs import IdleKeys

_TRAINING_KEYS = (
    "optim.",
    "scheduler",
    "callbacks",
    "checkpoint.best",
    "checkpoint.patience",
    "data.tuning_batch_size",
    "trainer.gradient_clip",
    "trainer.accumulate_grad_batches",
)
# The keys that are read only where a block's weights are solved for: by ADMM, or by sequential rounding.
SOLVER_KEYS = ("blocks.aim", "blocks.drift", "blocks.epochs", "blocks.damping")


def _always_idle(config: Config) -> IdleKeys:
    """Yield the keys, or prefixes of keys, that this run does not use, with the reason.

    These are refused even in one job of a sweep or a search.
    """
    if not task_of(config).by_blocks:  # only a language model can be compressed one block at a time
        yield ("blocks.",), "it is for language models, with data=text"
    if not task_of(config).teacher_forced:
        yield ("data.prefix",), "it is for a model that generates one text from another"
    yield from task_of(config).unused(config)
    yield from target_of(config).unused(config)
    if config.scheduler:
        yield ("optim.schedule", "optim.warmup"), "your scheduler takes its place"
    if config.quant.format == "fp8":
        yield ("quant.smoothing", "quant.calibration", "quant.percentile"), "FP8 covers each tensor's whole range"


def _idle_for_these_methods(config: Config, typed: TypedKeys) -> IdleKeys:
    """Yield the keys, or prefixes of keys, that only other methods would use, with the reason."""
    # The run does not train, and that is by default, since the user has set neither length.
    if not config.trainer.max_epochs and {"trainer.max_epochs", "trainer.max_steps"}.isdisjoint(typed):
        yield _TRAINING_KEYS, "these methods do not train unless you set trainer.max_epochs"
    if config.quant.get("calibration", "percentile") != "percentile":
        yield ("quant.percentile",), "it needs quant.calibration=percentile"
    if goes_by_blocks(config):
        is_obs = config.prune.kind == "obs"
        if not is_obs:
            yield ("blocks.solver",), "it is for prune=obs"
        prunes_by_admm = is_obs and config.blocks.solver == "admm"
        if not prunes_by_admm and config.quant.rounding not in ("auto", "sequential"):
            yield SOLVER_KEYS, "it is for prune=obs with blocks.solver=admm, and for quant.rounding=sequential"


def _has_default_value(config: Config, key: str) -> bool:
    """Return whether the config's value for `key` is the default in `conf/`."""
    group, _, name = key.partition(".")
    values = config[group]
    if group in ("scheduler", "callbacks"):
        return not values  # both are empty by default
    # A group's defaults are in the file of its chosen kind, such as `conf/prune/obs.yaml`. The trainer has no kind, and
    # uses `conf/trainer/default.yaml`. Any other section without a kind has its defaults in `conf/config.yaml`.
    option = values.get("kind", "default" if group == "trainer" else None)
    defaults = defaults_of("config")[group] if option is None else defaults_of(f"{group}/{option}")
    # `kind` chooses which file's defaults apply, so it never differs from them.
    return bool(name == "kind" or values.get(name) == defaults.get(name))


def idle_keys(config: Config, typed: TypedKeys, *, is_one_of_several_jobs: bool = False) -> list[str]:
    """Raise for a key that the user has set and that has no effect, or return such keys if they are tolerated.

    A key that is set to its default is let through, since a complete config file sets every key.

    In a sweep or a search, a key may be meant for jobs with other methods. So with `is_one_of_several_jobs`, such keys
    are returned instead of refused, and can be left out of this job's own command.
    """
    idle = []
    # Only a key that another job's methods would use can be tolerated.
    for is_tolerated, rules in (
        (False, _always_idle(config)),
        (is_one_of_several_jobs, _idle_for_these_methods(config, typed)),
    ):
        for prefixes, reason in rules:
            keys = [key for key in sorted(typed) if key.startswith(prefixes) and not _has_default_value(config, key)]
            if keys and not is_tolerated:
                raise ParingError(f"{keys[0]} would have no effect: {reason}")
            idle += keys
    return idle
