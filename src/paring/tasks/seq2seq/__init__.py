"""Registers the task of turning one text into another, as translation and summarisation do."""

from paring.plugins.registry import register
from paring.plugins.task import Task
from paring.tasks.generation.options import GenerationOptions, check_model

register(
    Task(
        "seq2seq",
        f"{__name__}.handler.Seq2SeqHandler",
        metrics=("chrf",),
        options=GenerationOptions,
        labels="any",
        teacher_forced=True,  # the forward pass takes the text as an input, and does not generate it
        needs=("graph", "cache"),
        defaults=lambda config: {"baseline.epochs": 0, "calibration.samples": 256, "data.batch_size": 16},
        check=check_model,
        unused=lambda config: [
            (("data.classes", "data.decimal"), "the labels are texts"),
            (("data.prompt",), "it is for embeddings; set data.prefix"),
        ],
    )
)
