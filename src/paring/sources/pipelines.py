"""Checking that a text model gives the same scores for Paring's padded batches as in a pipeline of transformers."""

from typing import Any

from torch import Tensor, nn

from paring.data.batches import Data
from paring.data.tables.texts import TextData
from paring.data.tables.tokens import Text
from paring.errors import ParingError
from paring.graph.calls import call, device_of, evaluating
from paring.scoring.logits import logits_of

_PIPELINES = {"SequenceClassification": "text-classification", "TokenClassification": "token-classification"}
"""The pipeline for each kind of model. The kind follows `For` in the name of the model's class."""
_COMPARED_TEXTS = 8
_TOLERANCE = 1e-3  # as a share of the largest score


def whole_texts(data: TextData) -> list[Text]:
    """Return a few validation texts that are not empty, and are not cut short."""
    # Four times as many as needed are looked at, since some will be dropped.
    texts = [data.texts[index] for index in data.splits["val"][: 4 * _COMPARED_TEXTS].tolist()]
    # A text is a tuple of one string or of two, and `all` is true if none of those is empty.
    return [text for text in data.encoder.uncut(texts) if all(text)][:_COMPARED_TEXTS]


def _pipeline_logits(pipeline: Any, text: Text) -> Tensor:
    """Return the logits that the pipeline computes for one text or pair, before it turns them into labels."""
    if pipeline.task == "token-classification":
        prepared = next(pipeline.preprocess(text[0], is_split_into_words=False))
    else:
        prepared = pipeline.preprocess(text[0] if len(text) == 1 else {"text": text[0], "text_pair": text[1]})
    logits: Tensor = pipeline.forward(prepared)["logits"][0]
    return logits


def require_same_as_pipeline(model: nn.Module, data: Data) -> None:
    """Refuse a classifier or a tagger of transformers whose pipeline gives other scores for the data's texts."""
    name = type(model).__name__
    task_name = _PIPELINES.get(name.split("For")[-1])
    if task_name is None or not isinstance(data, TextData) or not type(model).__module__.startswith("transformers."):
        return
    texts = whole_texts(data)
    if not texts:
        return
    import transformers

    inputs = data.encoder(texts)
    with evaluating(model):
        pipeline = transformers.pipeline(task_name, model, tokenizer=data.encoder.tokenizer, device=device_of(model))
        batched = logits_of(call(model, inputs)).cpu()
        tolerance = _TOLERANCE * batched.abs().max().clamp_min(1)
        for text, from_batch, mask in zip(texts, batched, inputs["attention_mask"], strict=True):
            from_pipeline = _pipeline_logits(pipeline, text)
            if from_batch.dim() == 2:  # a tagger scores each token, so drop the scores of the padding
                from_batch = from_batch[mask.bool()]
            if from_batch.shape != from_pipeline.shape or (from_batch - from_pipeline).abs().max() > tolerance:
                raise ParingError(
                    f"{name} gives other scores for a padded batch than its {task_name} pipeline does "
                    "for each text alone, so its file would differ from it. Pass batches of one text to paring.compress"
                )
