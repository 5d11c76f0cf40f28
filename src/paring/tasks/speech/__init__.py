"""Registers the task of transcribing speech, with Whisper."""

from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.task import Task
from paring.plugins.values import Name
from paring.tasks.generation.options import GenerationOptions, check_model

_IMAGE_KEYS = ("image_size", "channels", "mean", "std", "pad", "flip", "transforms", "classes", "ignore", "bit_depth")


class SpeechOptions(GenerationOptions):
    language: Name | None = option(None, doc="The spoken language, as a code such as `de`; null: detected in each clip")


register(
    Task(
        "speech",
        f"{__name__}.handler.SpeechHandler",
        metrics=("wer",),
        options=SpeechOptions,
        labels="any",
        teacher_forced=True,  # the forward pass takes the text as an input, and does not generate it
        needs=("graph", "cache"),
        # A clip gives the encoder's layers 1,500 rows, so few clips make a batch, and few are enough to calibrate on.
        defaults=lambda config: {"baseline.epochs": 0, "calibration.samples": 32, "data.batch_size": 4},
        check=check_model,
        unused=lambda config: [
            (tuple(f"data.{key}" for key in _IMAGE_KEYS), "it is for images"),
            (("data.prefix", "data.max_length"), "it is for texts"),
        ],
    )
)
