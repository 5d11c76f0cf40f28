"""Knowledge distillation (Hinton et al., 2015): training the model, or student, to imitate a teacher's outputs.

The student may also imitate the teacher's last feature map, which is the tensor that a model pools at its end.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from paring.callbacks.base import CompressionCallback, SavedState
from paring.callbacks.order import Stage
from paring.errors import ParingError, warn
from paring.graph.calls import call, copy_of, device_of, evaluating
from paring.graph.inputs import Inputs
from paring.graph.trees import NamedTensors, first_tensor, tensors_in
from paring.layers.adoption import make_compressible
from paring.layers.checkpoints import load_strictly
from paring.layers.macs import layer_macs
from paring.layers.plain import folded_copy
from paring.layers.sync import decay_with_warmup, sync_weights_to
from paring.methods.kd import KdOptions
from paring.methods.kd.features import LastMapRecorder, feature_loss, matching_channels, output_and_last_map
from paring.methods.kd.teachers import IntegerTeacher, run_teacher
from paring.scoring.logits import as_logits, as_rows, logits_of, usual_class_axis
from paring.system.seeding import kept_generators, seed_everything

_MIN_MACS_FOR_INT8 = 1.5e12  # the teacher's MACs over the whole training; this many take half a minute on one core
_CALIBRATION_SAMPLES = 128  # for an int8 teacher


def distillation_loss(student: Tensor, teacher: Tensor, temperature: float, *, class_axis: int | None = None) -> Tensor:
    """Return T^2 KL(softmax(teacher / T) || softmax(student / T)), as the mean over samples and tokens or pixels.

    By default logits are [batch, classes], [batch, time, classes] or [batch, classes, height, width].
    """
    if student.shape != teacher.shape:
        raise ParingError(f"the teacher gives logits of {tuple(teacher.shape)}, but the model {tuple(student.shape)}")
    axis = usual_class_axis(student) if class_axis is None else class_axis
    if student.shape[axis] < 2:
        raise ParingError(f"logits of {tuple(student.shape)} have one class on axis {axis}, so any softmax is 1")

    def log_p(logits: Tensor) -> Tensor:
        """Return the log-probabilities as [rows, classes]. They are finite even for a class that is masked out."""
        return F.log_softmax(as_rows(logits, axis).float() / temperature, 1).clamp_min(torch.finfo(torch.float32).min)

    return F.kl_div(log_p(student), log_p(teacher), log_target=True, reduction="batchmean") * temperature**2


class Distillation(CompressionCallback[KdOptions]):
    """Holds the teacher. In `training_step`, return `distillation.loss(task_loss, logits, inputs)`.

    `teacher` is one of: a module, "dense" for the model as it is before compression, or "ema" for a moving average of
    the compressed model.
    """

    stage = Stage.TEACHER  # the first in the order in which the methods act
    declared = KdOptions  # the class of `self.options`
    positional = ("teacher",)  # the option that may be passed without a keyword
    integer: IntegerTeacher | None = None  # the teacher in int8, if that is used
    pairs: Tensor | None = None
    """The matching channels of the model's and the teacher's last feature maps, found when training begins."""
    map_recorder: LastMapRecorder | None = None
    """Records the model's last feature map during a training step."""

    def prepare(self) -> None:  # called at the end of `__init__`
        # `source` is what the teacher is made from. "dense" is replaced by a copy of the model in `apply`, which runs
        # before any compression, and not at all if the model is compressed already.
        self.source: nn.Module | str = self.options.teacher
        if not isinstance(self.source, nn.Module) and self.source not in ("dense", "ema"):
            raise ParingError(f"teacher={self.source!r} must be a module, 'dense' or 'ema'")
        self.stored: NamedTensors = {}  # the teacher's weights from a checkpoint
        # This is the teacher that runs. Assigning it overwrites the option of that name too, so read `source` for that.
        self.teacher: nn.Module | None = None
        # Whether checkpoints store the teacher's weights. They do if the teacher is a copy of the dense model, since a
        # restarted program may no longer have that model.
        self.keeps_weights = False

    def apply(self) -> None:  # called once, before training
        if self.source == "dense":
            self.source = copy_of(self.model)
            self.keeps_weights = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.source == "dense":
            raise ParingError("the model is compressed already, so pass a dense one as teacher=; a checkpoint fills it")
        teacher = copy_of(self.source if isinstance(self.source, nn.Module) else self.model)
        if self.stored:
            load_strictly(teacher, self.stored)
        teacher = teacher.to(device_of(self.model)).eval().requires_grad_(False)
        # Checkpoints store `kept`, which still has its batch norms. A teacher that is not a moving average never
        # changes, so it runs as a second copy with its batch norms folded.
        self.kept = teacher
        self.step = trainer.global_step  # the step at which the moving average was last updated
        if self.source != "ema":
            teacher = copy_of(teacher)
            make_compressible(teacher, self.context.example)  # lets its layers take in their norms
            teacher = folded_copy(teacher, self.context.example)
        self.teacher = teacher
        with kept_generators():  # so that the work below does not change the training's random numbers
            seed_everything("teacher")
            if self.options.features and self.pairs is None:
                self.pairs = self._shared_channels(teacher)
            if self.source != "ema" and self.options.precision != "float":
                self.integer = self._int8_teacher(teacher, trainer)

    def why_not_compiled(self) -> str | None:
        # A run asks this before it compiles the training step, and leaves the step uncompiled if it gets a reason.
        if self.options.features:
            return "distill.features watches each operator of the forward pass, which the compiler cannot follow"
        return None

    def _shared_channels(self, teacher: nn.Module) -> Tensor:
        """Match the channels of the model's last feature map, which it pools at the end, with the teacher's."""
        with evaluating(self.model):
            _, student_map = output_and_last_map(self.model, self.context.inputs[0])
            _, teacher_map = output_and_last_map(teacher, self.context.inputs[0])
        if student_map is None or teacher_map is None:
            raise ParingError("distill.features needs a model and a teacher that end by pooling a feature map")
        pairs = matching_channels(student_map, teacher_map)
        if not pairs.numel():
            raise ParingError("distill.features needs a model that was made from its teacher: they share no channel")
        return pairs

    def _int8_teacher(self, teacher: nn.Module, trainer: Trainer) -> IntegerTeacher | None:
        """Return the teacher in int8, or None if that is not possible.

        With `precision="auto"`, it is also None if the training is too short to repay the time that quantizing takes.
        """
        is_required = self.options.precision == "int8"
        inputs = self.context.inputs
        example = self.context.example
        try:  # each error's text completes the warning at the end
            if device_of(teacher).type != "cpu":
                raise ParingError("it does not run on the CPU")
            # The int8 teacher gives only logits, while a task's own `imitation` loss may need all the outputs.
            if hasattr(self.context.task, "imitation") and len(tensors_in(call(teacher, example))) > 1:
                raise ParingError("it has several outputs")
            batch_size = len(first_tensor(inputs[0]))
            _, total_macs = layer_macs(teacher, example)
            sample_macs = total_macs / len(first_tensor(example))
            if not is_required and sample_macs * batch_size * trainer.estimated_stepping_batches < _MIN_MACS_FOR_INT8:
                return None
            # Take the batches that calibration needs, and one more on which to check the result.
            batches = inputs[: math.ceil(_CALIBRATION_SAMPLES / batch_size) + 1]
            return IntegerTeacher(self.kept, batches, features=bool(self.options.features))
        except ParingError as error:
            if is_required:
                warn(f"the teacher stays float, since {error}")
            return None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.options.features:
            self.map_recorder = LastMapRecorder()
            self.map_recorder.watch(self.model)

    def _stop_watching(self, *args: Any, **kwargs: Any) -> None:
        """Stop recording the feature map. This also serves as two of Lightning's hooks, whose arguments it ignores."""
        if self.map_recorder is None:  # assigning None again would make a compiled training step recompile
            return
        for hook in self.map_recorder.hooks:
            hook.remove()
        self.map_recorder = None

    on_before_backward = on_exception = _stop_watching

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._stop_watching()
        if self.source == "ema" and trainer.global_step > self.step:
            # This moves the teacher towards the model.
            sync_weights_to(self.model, self.kept, decay_with_warmup(self.options.decay, self.step))
            self.step = trainer.global_step

    def loss(self, task_loss: Tensor, logits: Tensor, inputs: Inputs) -> Tensor:
        """Return (1 - alpha) x task loss + alpha x distillation loss + features x feature loss.

        `alpha` and `features` are options. The feature loss is the relative error of the model's last feature map
        against the teacher's.
        """
        assert self.teacher is not None
        options = self.options
        student_map = None if self.map_recorder is None else self.map_recorder.last_map
        # The int8 teacher takes only one tensor, whose samples have the shape that it was exported with.
        if self.integer is not None and isinstance(inputs, Tensor) and inputs.shape[1:] == self.integer.shape:
            output, teacher_map = self.integer(inputs)
        else:
            with torch.no_grad():
                output, teacher_map = run_teacher(self.teacher, inputs, features=bool(options.features))
        # A task whose outputs are not a softmax's logits, such as regression, has its own loss for imitating a teacher.
        imitation = getattr(self.context.task, "imitation", None)
        if imitation is None:
            ours, theirs = logits_of(logits), logits_of(output)
            # If a model ends in its own softmax, turn its probabilities back into logits. This is skipped for a
            # sequence, whose scores may cover a whole vocabulary and so are too many for a second pass.
            if ours.dim() in (2, 4):  # [batch, classes] or [batch, classes, height, width]
                ours, theirs = as_logits(ours), as_logits(theirs)
            teacher_loss = distillation_loss(ours, theirs, options.temperature, class_axis=options.class_axis)
        else:
            teacher_loss = imitation(logits, output)
        loss = (1 - options.alpha) * task_loss + options.alpha * teacher_loss
        if student_map is None or teacher_map is None or self.pairs is None:
            return loss
        return loss + options.features * feature_loss(student_map, teacher_map, self.pairs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "integer": None}  # an ONNX Runtime session cannot be pickled

    def adjust_loss(self, loss: Tensor, output: Any, inputs: Inputs) -> Tensor:
        # Paring's own training step calls this. A training step that a user has written calls `loss` directly.
        return self.loss(loss, output, inputs)

    def state_dict(self) -> SavedState:
        saves_teacher = self.teacher is not None and (self.source == "ema" or self.keeps_weights)
        state = {"teacher": self.kept.state_dict() if saves_teacher else self.stored}
        return state if self.pairs is None else {**state, "pairs": self.pairs}

    def load_state_dict(self, state_dict: SavedState) -> None:
        self.stored = state_dict["teacher"]
        self.pairs = state_dict.get("pairs")
        self.keeps_weights |= bool(self.stored)
