"""A task of your own: classes that have an order, such as grades, scored by the mean distance between them.

    PYTHONPATH=examples paring train plugins=[own_task] task=ordinal quant=ptq

The order is that of the classes' names, unless `data.classes` lists them.
"""

import torch
import torch.nn.functional as F
from torchmetrics import MeanAbsoluteError

import paring


class OrdinalOptions(paring.TaskOptions):
    distance_weight: float = paring.option(0.5, doc="Of the expected distance in the loss, beside cross-entropy")


def logits_in(output):
    """A model of transformers gives a dict, and most others give the tensor itself."""
    return output["logits"] if isinstance(output, dict) else output


def answer(given, outputs, about):
    """Answer for one sample. A run's `predict.py` gets a copy of this function, so it has its own imports."""
    import numpy as np

    logits = outputs.get("logits", next(iter(outputs.values())))[0].astype(np.float64)
    chances = np.exp(logits - logits.max())
    chances /= chances.sum()
    best = int(chances.argmax())
    expected = float(chances @ np.arange(len(chances)))
    return {"label": about["classes"][best], "probability": float(chances[best]), "expected_rank": expected}


class Ordinal(paring.TaskHandler):
    """Its labels are classes, so Paring reads the data and builds the model as it does for a classifier."""

    script = (answer,)

    def scorer(self, settings, classes, label_smoothing):
        def loss(output, target):
            logits = logits_in(output)
            distances = (torch.arange(logits.shape[1], device=logits.device) - target[:, None]).abs()
            expected_distance = (logits.softmax(1) * distances).sum(1).mean()
            cross_entropy = F.cross_entropy(logits, target, label_smoothing=label_smoothing)
            return cross_entropy + settings.distance_weight * expected_distance

        def likeliest(output):
            return logits_in(output).argmax(1)

        return paring.CustomTask(loss, MeanAbsoluteError(), decode=likeliest, name=settings.metric)


paring.register(paring.Task("ordinal", Ordinal, metrics=("mean_distance",), options=OrdinalOptions, labels="class"))
