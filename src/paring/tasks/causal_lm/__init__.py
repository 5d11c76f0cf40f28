"""Predicting each next token."""

from paring.plugins.registry import register
from paring.plugins.task import Task
from paring.tasks.causal_lm.settings import defaults_for, require_workable, unused_keys

register(
    Task(
        "causal_lm",
        f"{__name__}.handler.CausalLmHandler",
        metrics=("perplexity", "divergence"),
        labels="none",
        data_kind="text",
        by_blocks=True,
        needs=("language model",),
        supports=("labels",),
        defaults=defaults_for,
        check=require_workable,
        unused=unused_keys,
    )
)
