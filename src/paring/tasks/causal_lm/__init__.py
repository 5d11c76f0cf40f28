"""Registers the task of a language model, which predicts each next token."""

from paring.plugins.registry import register
from paring.plugins.task import Task
from paring.tasks.causal_lm.settings import defaults_for, require_workable, unused_keys

register(
    Task(
        "causal_lm",
        f"{__name__}.handler.CausalLmHandler",
        metrics=("perplexity", "divergence"),
        labels="none",  # no labels are read, since the text gives its own targets
        data_kind="text",
        by_blocks=True,  # the model is compressed one block at a time, unless a method needs the whole of it
        needs=("language model",),  # what the target must support
        supports=("labels",),  # a method that needs labels can still run, with the next tokens as those
        defaults=defaults_for,
        check=require_workable,
        unused=unused_keys,
    )
)
