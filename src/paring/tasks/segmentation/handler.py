"""The task of a segmenter, which gives each pixel of an image a class."""

from collections.abc import Sequence
from typing import Any

from torchvision import models

from paring.config.schema import Config, PluginConfig
from paring.inference.file import Prediction, ShippedFile
from paring.scoring.logits import as_logits, logits_of
from paring.scoring.scorer import Scorer
from paring.tasks.segmentation.scorer import MaskScorer
from paring.tasks.segmentation.standalone import answer
from paring.tasks.task import TaskHandler


class SegmentationHandler(TaskHandler):
    script = (answer,)  # the function that is copied into a run's `predict.py`

    def scorer(self, settings: PluginConfig, classes: Sequence[str], label_smoothing: float) -> Scorer:
        # A run and `paring eval` call this for the loss and the metric.
        return MaskScorer(classes, label_smoothing)

    def recognises(self, config: Config) -> bool:
        """Return whether one of torchvision's segmenters is given a folder, which must then hold masks.

        Under `task=auto`, each task is asked this in turn before the data is loaded.
        """
        if config.model.kind != "torchvision" or config.data.kind != "folder":
            return False
        return config.model.name in models.list_models(models.segmentation)

    def answers(self, file: ShippedFile, names: Sequence[str], output: Any) -> list[Prediction]:
        """Return each image's `mask`, and the `shares` of its pixels that each class has.

        The `label` is the class with the most pixels, and `probability` is its mean probability over those pixels.

        `paring predict` calls this after it has run the file on a batch.
        """
        # `logits_of` picks the class scores out of the output, and `as_logits` undoes any softmax that the model has
        # applied. Both results are [images, height, width]: each pixel's highest probability, and the class that has
        # it.
        probabilities, masks = as_logits(logits_of(output).float()).softmax(1).max(1)
        answers = []
        for mask, pixel_probabilities in zip(masks, probabilities, strict=True):
            shares = mask.flatten().bincount(minlength=len(file.classes)) / mask.numel()
            largest = int(shares.argmax())
            answers.append(
                {
                    "label": file.classes[largest],
                    "probability": float(pixel_probabilities[mask == largest].mean()),
                    "shares": {name: share for name, share in zip(file.classes, shares.tolist(), strict=True) if share},
                    "mask": mask,
                }
            )
        return answers

    def phrase(self, answer: Prediction) -> str:
        # `paring predict` prints these words after each input's name.
        return ", ".join(f"{name} {share:.1%}" for name, share in answer["shares"].items())
