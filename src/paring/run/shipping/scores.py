"""Scoring a run's exported file beside the dense (uncompressed) model's file, on the test and the validation split.

An `Artifact` is an exported model that can be run. `run.target` is the runtime that it is for, whereas a batch's target
is its labels.
"""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from paring.data.batches import Data
from paring.data.images.pictures import write_png
from paring.graph.calls import without_tf32
from paring.graph.spool import Spool
from paring.records.summaries import BLOCKS, PICTURES, Answer, ClassRow, Figures
from paring.run.context import RunContext
from paring.run.shipping.objections import UNKNOWN_SKILLS, Skills
from paring.scoring.pairs import as_reported, class_scores, paired_drop, scores_by_block
from paring.scoring.scorer import evaluate
from paring.system.files import write_text
from paring.targets.artifact import Artifact, Split

_ALSO_KEPT = ("accuracy", "auc", "snr", "cosine", "perplexity", "map50", "map_small", "map_medium", "map_large")
"""The scores that a summary keeps beside the metric, where the task gives them."""


def split_of(run: RunContext, name: str) -> Split:
    """Return the split `name` in the form that artifacts run on.

    An artifact may divide a batch into smaller ones. With the quantizer `abs_max` it must not, since the activations'
    ranges are then measured on each batch. It keeps its outputs for reuse, unless they are too large.
    """
    batches = partial(run.data.evaluation, name)
    return Split(
        name,
        batches,
        # `by_blocks` marks a language model, which is compressed a piece at a time. Its logits are too large to keep.
        keeps_outputs=not run.task.by_blocks,
        divisible=run.config.quant.activation_quantize_type != "abs_max",
        scratch=run.scratch,
        progress=run.bars,
    )


def targets_of(data: Data, split: str) -> Spool[Any]:
    """Return each batch's target.

    If the split has no labels, class 0 stands in for them. That does no harm, since only comparisons with the dense
    model's outputs are then reported.
    """
    return Spool(target * 0 if split in data.unlabelled else target for _, target in data.evaluation(split))


def validation_scores(run: RunContext, dense: Artifact, file: Artifact) -> Figures:
    """Return the metric of the dense file and of the exported one on the validation split, if that has labels."""
    if "val" in run.data.unlabelled:
        return {}
    scorer = run.scorer()
    targets = targets_of(run.data, "val")
    named_outputs = zip(("dense", "exported"), run.backend.outputs(split_of(run, "val"), dense, file), strict=True)
    return {name: evaluate(scorer, outputs, targets)[scorer.metric.name] for name, outputs in named_outputs}


class HeldOutScores:
    """Holds the dense file's and the exported one's outputs on the test split, and computes figures from them."""

    def __init__(self, run: RunContext, dense: Artifact, file: Artifact) -> None:
        self.run = run
        self.scorer = run.scorer()
        self.split = split_of(run, "test")
        self.dense_outputs, self.file_outputs = run.backend.outputs(self.split, dense, file)
        self.targets = targets_of(run.data, "test")
        self.labelled = "test" not in run.data.unlabelled

    def reported(self, scores: Figures) -> Figures:
        """Return the scores that a summary keeps. The task's metric is there twice: under its name, and as "score"."""
        if not self.labelled:
            return {}
        metric = self.scorer.metric.name
        kept = {name: value for name, value in scores.items() if name in (*_ALSO_KEPT, metric)}
        return {**kept, "score": scores[metric]}

    def of_model(self, model: nn.Module, file: Artifact) -> Figures:
        """Return the test scores of a model in PyTorch, and its `agreement` with the `file` that it was exported to."""
        # The model goes to the run's device, except for a target of weights only, which moves it there piece by piece.
        if self.run.target.holds_graph:
            self.run.place(model.eval())
        with torch.no_grad(), without_tf32():
            # `outputs` are the model's in PyTorch, and `references` are the file's on the same batches.
            answering = self.run.handler.answering(model, self.run.data)
            outputs, references = self.run.backend.simulated_outputs(self.split, answering, file)
            scores = evaluate(self.scorer, outputs, self.targets, references)
        if self.run.target.holds_graph:
            model.cpu()
        return scores

    def dense_figures(self) -> Figures:
        """Return the dense file's scores."""
        return self.reported(evaluate(self.scorer, self.dense_outputs, self.targets))

    def exported_figures(self) -> Figures:
        """Return the file's scores, its drop from dense with an interval, and how far the two files' outputs differ."""
        scores = evaluate(self.scorer, self.file_outputs, self.targets, self.dense_outputs)
        drop = paired_drop(self.scorer, self.file_outputs, self.dense_outputs, self.targets) if self.labelled else {}
        return {
            **self.reported(scores),
            **as_reported(drop, self.run.data.size("test")),  # leaves out the interval if there are too few samples
            "dense_agreement": scores["agreement"],
            "divergence": scores["divergence"],
        }

    def by_class(self) -> list[ClassRow]:
        """Return each class's score with the dense file and with the exported one."""
        if not self.labelled:
            return []
        data = self.run.data
        before = class_scores(self.scorer, self.dense_outputs, self.targets)
        after = class_scores(self.scorer, self.file_outputs, self.targets)
        return [
            ClassRow(
                name=data.classes[label],
                samples=data.class_counts["test"][label],
                dense=score,
                exported=after[label],
                drop=self.scorer.metric.lost(score, after[label]),
            )
            for label, score in before.items()
            if label < len(data.classes)  # the model may have more outputs than the data has classes
        ]

    def skills(self) -> Skills:
        """Return how far above chance the dense file and the exported one are."""
        if not self.labelled:
            return UNKNOWN_SKILLS
        return self.scorer.skill(self.dense_outputs, self.targets), self.scorer.skill(self.file_outputs, self.targets)

    def write_picture(self) -> None:
        """Draw some test images with both files' answers, if the task has such a picture."""
        if not hasattr(self.scorer, "picture") or self.scorer.metric.name not in PICTURES:
            return
        images = (inputs for inputs, _ in self.split.batches())
        picture = self.scorer.picture(images, self.targets, self.dense_outputs, self.file_outputs)
        if picture is not None:
            file_name, _caption = PICTURES[self.scorer.metric.name]
            write_png(self.run.folder.path / file_name, picture)

    def answers(self) -> list[Answer]:
        """Return the samples on which the two files' answers differ most, if the task's answers are texts."""
        if not hasattr(self.scorer, "examples"):
            return []
        return list(self.scorer.examples(self.targets, self.dense_outputs, self.file_outputs))

    def write_sample_blocks(self, earlier_rounds: Sequence[Any]) -> None:
        """Divide the test samples into blocks, and store how much each block adds to the file's score.

        `earlier_rounds` has the same figures for each earlier round of a method that compresses in rounds, and is
        stored after them. With these figures, a sweep's ranking compares two runs on the same samples.
        """
        if self.labelled:
            blocks = scores_by_block(self.scorer, self.file_outputs, self.targets)["blocks"]
            write_text(self.run.folder.path / BLOCKS, json.dumps([blocks, *earlier_rounds]))
