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
    # Each `doc` follows the option's name in the documentation, as in "temperature: Of both softmaxes". A `Unit` is a
    # number from 0 to 1. With `keyword=Any`, a caller in Python may pass the teacher as a module.
    teacher: Teacher = option("dense", doc="`dense`, `ema`, a file of weights, or a Paring run", keyword=Any)
    alpha: Unit = option(0.9, doc="The teacher's share of the loss")
    temperature: Positive = option(2.0, doc="Of both softmaxes")
    decay: Unit = option(0.999, doc="Of the `ema` teacher")
    features: NotNegative = option(0.0, doc="The weight of matching the teacher's last feature map; try 10 after a cut")
    precision: Literal["float", "int8", "auto"] = option(
        "float", doc="Of a fixed teacher; `auto`: int8 on a CPU, if the training is long enough to repay making it"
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
