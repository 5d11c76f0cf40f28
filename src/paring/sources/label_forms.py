"""Working out the form of a caller's labels, by comparing them with their model's output for the same batch.

A `LabelForm` is a word for what a sample's label is: a "class", "token classes", a "mask", "values" to regress, a
yes-or-no "flag", several "flags", or "none". The `scores` are the model's main output, such as its logits.
"""

from typing import Any

from torch import Tensor, nn

from paring.data.targets import IGNORED, are_distributions, are_whole
from paring.errors import ParingError, name_some
from paring.graph.inputs import Inputs
from paring.graph.trees import tensor_list, tensors_in
from paring.plugins.registry import usual_task
from paring.plugins.task import LabelForm
from paring.scoring.logits import are_probabilities, logits_of, usual_class_axis
from paring.scoring.sigmoids import gives_probabilities

_FORM_BY_AXIS_COUNT: dict[int, LabelForm] = {2: "class", 3: "token classes", 4: "mask"}
"""The form of labels that are classes, by the number of axes of the model's scores.

There is one class for each sample, for each token, or for each pixel.
"""


def _form_with_the_scores_shape(model: nn.Module, inputs: Inputs, labels: Tensor, scores: Tensor) -> LabelForm:
    """Return the form of labels that have the scores' shape: one-hot classes, values, or yes-or-no "flags"."""
    distinct = labels.unique().tolist()
    if are_distributions(labels):
        # Rows that add up to 1 are one-hot or smoothed classes, unless they hold many different shares and the model
        # outputs such shares too. Then they are values to predict.
        are_shares = not are_whole(labels) and len(distinct) > 2
        model_predicts_shares = are_shares and are_probabilities(scores.movedim(1, -1))
        if not model_predicts_shares:
            return _FORM_BY_AXIS_COUNT[labels.dim()]
    are_yes_or_no = set(distinct) <= {0, 1, IGNORED}  # `IGNORED` marks a missing label
    if not are_yes_or_no:
        # Two different integers for a model with one output may be two classes as well as two values.
        if scores[0].numel() == 1 and not labels.is_floating_point() and len(distinct) == 2:
            raise ParingError(
                f"the labels are {name_some(distinct)}, for a model with one output. Make them 0 and 1 "
                "if they are two classes, or add task=regression to the recipe if they are values"
            )
        return "values"
    form: LabelForm = "flags" if scores.dim() == 2 and scores.shape[1] > 1 else "flag"
    # Outputs that all lie near 0 and 1 may be a regression's values rather than logits, unless a sigmoid gave them.
    may_be_values = scores.min() > -1 and scores.max() < 2
    if may_be_values and not gives_probabilities(model, inputs):
        raise ParingError(
            "the labels are all 0 or 1, and the outputs lie near them, which has two readings. Add "
            f"task={usual_task(form).name} to the recipe if each output is a logit, or task=regression if it is the "
            "value itself"
        )
    return form


def form_for(model: nn.Module, inputs: Inputs, labels: Any, output: Any) -> LabelForm:
    """Return the form that the labels and the output both fit. Labels that fit none are refused, and never dropped."""
    if not tensors_in(labels):
        return "none"
    scores = logits_of(output)
    # Only one tensor of labels and float scores can fit a form, and neither may be a scalar.
    if isinstance(labels, Tensor) and labels.dim() and scores.dim() and scores.is_floating_point():
        if scores.squeeze().shape == labels.squeeze().shape:
            return _form_with_the_scores_shape(model, inputs, labels, scores)
        classes = scores.shape[usual_class_axis(scores)]
        # Class indices are whole numbers, and there is one of them for each set of `classes` scores.
        if scores.dim() in _FORM_BY_AXIS_COUNT and labels.numel() * classes == scores.numel() and are_whole(labels):
            return _FORM_BY_AXIS_COUNT[scores.dim()]
    shapes = name_some([tuple(tensor.shape) for tensor in tensor_list(labels)])
    raise ParingError(
        f"labels of {shapes} are no classes, masks or values for an output of {tuple(scores.shape)}. To score by them, "
        "pass task=paring.CustomTask(...); to compare with the model's own outputs, pass task='fidelity'"
    )
