"""`distill=kd`: knowledge distillation, in which the compressed model, or student, learns to imitate a teacher."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from paring.plugins.method import Method
from paring.plugins.options import Options, option
from paring.plugins.registry import register
from paring.plugins.values import NotNegative, Positive, Unit, absolute

# "dense" is the uncompressed model, and "ema" is a moving average of the student. Anything else is a path.
Teacher = Annotated[str, AfterValidator(lambda value: value if value in ("dense", "ema") else absolute(value))]


class KdOptions(Options):
    # A `Unit` is a number from 0 to 1. With `keyword=Any`, a caller in Python may pass the teacher as a module.
    teacher: Teacher = option(
        "dense",
        doc="`dense`: the uncompressed model; `ema`: a moving average of the student; or the path of a file of "
        "weights or of a Paring run",
        keyword=Any,
    )
    alpha: Unit = option(0.9, doc="The weight of the distillation loss. The task's loss gets 1 - `alpha`")
    temperature: Positive = option(
        2.0, doc="The number by which the student's and the teacher's logits are divided before the softmax"
    )
    decay: Unit = option(0.999, doc="With `teacher=ema`, the share of the old average that each step keeps")
    features: NotNegative = option(
        0.0, doc="The weight of a loss for matching the teacher's last feature map; try 10 after removing channels"
    )
    precision: Literal["float", "int8", "auto"] = option(
        "float",
        doc="How any teacher but `ema` computes: `float`, `int8` or `auto`. `auto` is int8 on a CPU, if the training "
        "is long enough to repay the time of quantizing",
    )
    # The axis of the model's output that runs over the classes. It can be set in Python only.
    class_axis: int | None = option(None, config=False)


register(
    Method(
        "distill",
        "kd",
        KdOptions,
        f"{__name__}.callback.Distillation",
        training="needed",  # the method acts only in a run that trains
        exports=(f"{__name__}.callback.distillation_loss",),  # offered as `paring.distillation_loss`
        # It cannot work on one block at a time. The value is the setting that a message names as the cause.
        needs=lambda config: {"whole model": "distill=kd"},
    )
)
