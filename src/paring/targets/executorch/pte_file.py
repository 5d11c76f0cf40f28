"""Writing a model as one `.pte` file, after checking it.

The `Gate` does the check: it runs the file and the model on the same inputs, and compares their outputs. An `Entry` is
a model wrapped so that it takes and gives plain tensors. `Axes` holds an example input and its dynamic axes, which are
those whose size may vary, and `Sizes` maps the names of such axes to sizes.
"""

from pathlib import Path

from torch import Tensor, nn
from torch.export import ExportedProgram

from paring.errors import ParingError, name_some
from paring.graph.axes import BATCH, Axes
from paring.graph.calls import evaluating
from paring.graph.layouts import faster_layout
from paring.graph.trees import tensor_list
from paring.system.files import PlainData, write_bytes
from paring.system.seeding import kept_generators
from paring.targets.artifact import Written
from paring.targets.executorch.deployable import deployable
from paring.targets.executorch.lowering import bounded_capture, lower
from paring.targets.executorch.runner import Program
from paring.targets.executorch.suppression import OUTPUTS, WithSuppression
from paring.targets.gate import Gate, UncheckedFile
from paring.targets.graphs import Graph, Sizes
from paring.targets.programs import Entry, Source, root_cause, sizes_beyond_guards

# If XNNPACK runs a whole model, a dynamic batch costs no time. It costs only the memory for the inputs and outputs of
# the largest batch. So a file that is meant for one sample takes larger batches too, within these two limits.
_LARGEST_CHEAP_BATCH = 64
_BYTES_FOR_BATCH = 8 * 2**20  # a phone can spare 8 MB for a batch's inputs and outputs
# XNNPACK takes these operators at any batch size. Others, such as a slice, it takes only if all sizes are fixed.
_TAKEN_AT_ANY_BATCH = {
    "conv2d", "linear", "batch_norm", "add", "sub", "mul", "div", "cat", "flatten", "view", "reshape", "dropout",
    "relu", "relu6", "hardtanh", "hardswish", "hardsigmoid", "silu", "sigmoid", "gelu", "tanh", "leaky_relu", "softmax",
    "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "mean", "clone",
    "quantize_per_tensor", "dequantize_per_tensor", "dequantize_per_channel", "dequantize_per_channel_group",
}  # fmt: skip


def _largest_cheap_batch(program: ExportedProgram) -> int:
    """Return the largest batch that the file could take without getting slower or needing much more memory.

    `program` is captured for one sample.
    """
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    # An operator's name is like "add_.Tensor": an underscore if it works in place, and then its overload.
    operators = {getattr(call, "__name__", "").partition(".")[0].rstrip("_") for call in calls}
    if not operators <= _TAKEN_AT_ANY_BATCH:
        return 1
    inputs_and_outputs = {*program.graph_signature.user_inputs, *program.graph_signature.user_outputs}
    sample_bytes = sum(node.meta["val"].nbytes for node in program.graph.nodes if node.name in inputs_and_outputs)
    fitting_samples = _BYTES_FOR_BATCH // int(sample_bytes)
    return max(min(fitting_samples, _LARGEST_CHEAP_BATCH), 1)


def _with_single_sample(axes: Axes) -> Axes:
    """Return the axes of a file whose batch is fixed at one sample."""
    without_batch = [{axis: name for axis, name in named.items() if name != BATCH} for named in axes.named]
    return Axes(axes.resized({BATCH: 1}), without_batch)


def _output_batch_axes(entry: nn.Module, axes: Axes) -> tuple[list[int | None], list[int]]:
    """Return the axis of each output that grows with the batch, or None, and each output's number of axes."""
    with evaluating(entry):
        outputs_for_two, outputs_for_three = (entry(*tensor_list(axes.resized({BATCH: count}))) for count in (2, 3))
    batch_axes = []
    for small, large in zip(outputs_for_two, outputs_for_three, strict=True):
        growing = [axis for axis in range(small.dim()) if small.shape[axis] != large.shape[axis]]
        batch_axes.append(growing[0] if growing else None)
    return batch_axes, [y.dim() for y in outputs_for_two]


class _KeepingBatchAxes(Entry):
    """An `Entry` whose outputs keep their batch axes for a single sample too, where a `squeeze()` would drop them."""

    def __init__(self, model: nn.Module, axes: Axes) -> None:
        super().__init__(model, axes.example)
        self.batch_axes, self.ranks = _output_batch_axes(Entry(model, axes.example), axes)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = []
        for y, axis, rank in zip(super().forward(*inputs), self.batch_axes, self.ranks, strict=True):
            has_lost_batch_axis = axis is not None and y.dim() < rank
            outputs.append(y.unsqueeze(axis) if has_lost_batch_axis else y)
        return tuple(outputs)


class _Writer:
    """Makes the file of one graph.

    If a file is wrong at some size of a dynamic axis, the gate may make that axis static in `source.axes`, and then
    asks for a new file.
    """

    def __init__(self, graph: Graph) -> None:
        self.options = graph.options
        self.source = Source(graph)  # a float32 copy of the model, with the names and dynamic axes of its inputs
        with_integers = deployable(self.source.model, self.source.two_samples())
        # This is the module that goes into the file. `around` adds any wrapper that computes the file's outputs.
        self.stored = self.options.around(with_integers).eval()
        self.stored.requires_grad_(False)  # or torch would trace the backward pass of NMS's loop too, and fail on it
        self.details: PlainData = {}  # facts about the last file that was made, for the run's summary

    def _largest_sizes(self) -> Sizes:
        """Return the largest size of each dynamic axis. For the batch, that is the size at which the file is timed."""
        axes = self.source.axes
        if unbounded := [name for name in axes.besides_batch() if name not in self.options.largest]:
            raise ParingError(
                f"ExecuTorch plans its memory ahead, so it needs the largest size of {name_some(unbounded)}; set "
                f"export.largest={{{unbounded[0]}:SIZE}}"
            )
        largest = {name: self.options.largest[name] for name in axes.besides_batch()}
        if BATCH in axes.sizes():
            # The NMS in a detector's file is written for one image.
            largest[BATCH] = 1 if self.options.suppression else self.options.batch_size
        return largest

    def _captured(self, entry: nn.Module) -> tuple[ExportedProgram, Axes, Sizes]:
        """Capture `entry`, and return the program, the axes that are dynamic in it, and their largest sizes.

        If the file need take only one sample, its batch is fixed at 1, unless a dynamic batch costs next to nothing.
        """
        axes = self.source.axes
        largest = self._largest_sizes()
        if largest.get(BATCH) != 1:  # larger batches are needed, or the batch is no dynamic axis at all
            return bounded_capture(entry, axes, largest), axes, largest
        single = _with_single_sample(axes)
        program = bounded_capture(entry, single, largest)
        cheap_batch = 1 if axes.besides_batch() else _largest_cheap_batch(program)
        if cheap_batch == 1:
            return program, single, largest
        largest = {BATCH: cheap_batch}
        return bounded_capture(entry, axes, largest), axes, largest

    def _lowered(self, entry: nn.Module, outputs: list[str], output_batch_axes: list[int | None]) -> UncheckedFile:
        """Return the file of `entry`, whose `outputs` have these names and batch axes."""
        axes = self.source.axes
        try:
            program, file_axes, largest = self._captured(entry)
        except ParingError:
            raise
        except Exception as error:  # the forward is the user's code
            raise ParingError(
                f"torch.export cannot capture the model, as ExecuTorch needs: {root_cause(error)}"
            ) from error
        # At some sizes the forward may leave the traced path. The gate checks those of them that the file takes.
        suspect_sizes = []
        for sizes in sizes_beyond_guards(program, file_axes):
            if all(size <= largest[name] for name, size in sizes.items()):
                suspect_sizes.append(sizes)
        # A model without a dynamic batch runs only at its example's batch size, which may be 1.
        one_at_a_time = BATCH not in largest and tensor_list(axes.example)[0].shape[:1] == (1,)
        interface = {  # `Program` reads this from the file's metadata
            "inputs": self.source.inputs,
            "outputs": outputs,
            "axes": axes.named,
            "output_batch_axes": output_batch_axes,
            "one_at_a_time": one_at_a_time,
        }
        try:
            lowered = lower(program, file_axes, largest, {**self.options.metadata, "interface": interface})
        except Exception as error:  # ExecuTorch's passes raise errors of every class
            raise ParingError(f"the model cannot be lowered to ExecuTorch: {root_cause(error)}") from error
        file = Program(lowered.content)
        self.details = {"largest": file.largest, "portable_operators": lowered.portable_operators}
        return UncheckedFile(lowered.content, file, lambda: lowered.nonzeros, suspect_sizes)

    def make_file(self) -> UncheckedFile:
        """Return the file that gives the model's own outputs."""
        entry = _KeepingBatchAxes(self.stored, self.source.axes)
        return self._lowered(entry, self.source.outputs_of(self.stored), entry.batch_axes)

    def make_detector_file(self, suppression: PlainData) -> UncheckedFile:
        """Return the file that applies non-maximum suppression (NMS), with these settings, to the model's outputs."""
        detector = Entry(self.stored, self.source.axes.example)
        entry = WithSuppression(detector, self.source.outputs_of(self.stored), suppression)
        return self._lowered(entry, OUTPUTS, output_batch_axes=[0] * len(OUTPUTS))


def write_pte(graph: Graph, path: Path) -> Written:
    """Write the file if it passes the gate. A detector's NMS is added after that check."""
    options = graph.options
    with kept_generators():  # exporting must not change the random numbers that the caller draws next
        writer = _Writer(graph)
        source = writer.source
        example = source.two_samples()
        has_one_argument = len(example.args) == 1 and not example.kwargs
        if options.samples and has_one_argument:
            # The gate runs the model on all the samples, which may be faster in the channels-last layout.
            faster_layout(source.model, example.args[0])
        checked, figures = Gate(source.model, source.axes, options, writer.make_file).checked_file()
        if options.suppression is not None:
            checked = writer.make_detector_file(options.suppression)
    write_bytes(path, checked.content)
    figures["portable_operators"] = sum(writer.details["portable_operators"].values())
    return Written(figures, details=writer.details)
