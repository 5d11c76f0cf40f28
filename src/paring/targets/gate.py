"""The one check before any file is written: it must agree with the model, on real samples and at every size."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paring.errors import ParingError, WrongFileError, name_some, warn
from paring.graph.axes import BATCH, SEQUENCE, Axes, runs
from paring.graph.calls import probe, same_output
from paring.graph.inputs import Inputs
from paring.graph.trees import Call, NamedTensors, first_tensor, map_floats, tensor_list
from paring.records.summaries import Figures
from paring.targets.agreement import export_error
from paring.targets.graphs import ExportOptions, Sizes
from paring.targets.patterns import broken_patterns, stored_sparsity
from paring.targets.runner import Runner

FileTest = Callable[[Runner], bool]
"""Says whether an open file is right."""
_LARGEST_USUAL_BATCH = 8  # for a check that is not about the batch size
_LONE_SAMPLES = 4  # that are also run one at a time
_SMALL_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # tried for a dynamic axis, in this order
_BLANKS = {"zeros": 0.0, "one constant": 0.3}  # the constant lies on no usual grid
_FLOAT32_NOISE = 1e-7  # about the rounding of float32
_BLANK_LEEWAY = 5  # all values of a blank input round the same way, so their errors add up and do not cancel


def _filled(example: Call, value: float, noise: float = 0.0) -> Call:
    """Return the example with `value` in each floating-point tensor, give or take `noise`."""

    def fill(x: Tensor) -> Tensor:
        return value + noise * torch.arange(x.numel(), device=x.device).sin().reshape(x.shape).to(x.dtype)

    filled: Call = map_floats(fill, example)
    return filled


@dataclass
class UncheckedFile:
    """A file that has not been checked yet."""

    content: bytes
    file: Runner
    nonzeros: Callable[[], NamedTensors]
    """Gives, for each stored weight, where it is not zero."""
    suspect_sizes: list[Sizes] = field(default_factory=list)
    """Sizes at which the forward may take another path than the traced one."""
    mended: "Callable[[FileTest], UncheckedFile | None]" = lambda agrees: None
    """Gives a file that passes the given test, if leaving some of the runtime's operators in float makes one."""


def _described(error: float, explained: float) -> str:
    """Say how a file disagrees, in words that follow "the file"."""
    if math.isinf(error):
        return "has outputs of other shapes than the model, or NaN in other places"
    return f"is {error:.1%} off, where rounding explains {explained:.1%}"


@dataclass
class Gate:
    """Checks files against `model`, the one that the user evaluates. With `half`, they compute in 16 bits.

    `make_file` gives a file whose dynamic axes are those that `axes` has at that time.
    """

    model: nn.Module
    axes: Axes
    options: ExportOptions
    make_file: Callable[[], UncheckedFile]
    half: bool = False
    candidate: UncheckedFile = field(init=False)
    """The file that is being checked."""

    def _example_at(self, sizes: Sizes) -> Call:
        """Return the example with these sizes along its named axes, and by default with a small batch."""
        batch = max(self.axes.sizes().get(BATCH, 2), 2)
        return self.axes.resized({BATCH: min(batch, _LARGEST_USUAL_BATCH), **sizes})

    def _runs_at(self, sizes: Sizes) -> bool:
        return runs(self.model, self._example_at(sizes))

    def _smallest(self, names: Sequence[str]) -> list[Sizes]:
        """Return the smallest size below the example's that the model takes along all these axes, if there is one."""
        limit = min(self.axes.sizes()[name] for name in names)
        for size in _SMALL_SIZES:
            sizes = dict.fromkeys(names, size)
            if size < limit and self._runs_at(sizes):
                return [sizes]
        return []

    def _larger(self, names: Sequence[str]) -> list[Sizes]:
        """Return sizes above the example's that the model takes along these axes, up to the declared largest.

        A model may need a length that its strides divide, so both an odd size and a multiple are tried.
        """
        own = self.axes.sizes()
        wanted = [{name: own[name] * 3 // 2 + 1 for name in names}, {name: 2 * own[name] for name in names}]
        largest = self.options.largest
        if declared := {name: largest[name] for name in names if name in largest}:
            wanted = [sizes for sizes in wanted if all(sizes[name] < most for name, most in declared.items())]
            wanted.append({**declared, BATCH: 1})
        return list(filter(self._runs_at, wanted))

    def _other_sizes(self) -> Iterator[Sizes]:
        """Yield the sizes to check a file at: of each dynamic axis, of all at once, of the batch, and suspect ones."""
        own = self.axes.sizes()
        names = self.axes.besides_batch()
        for name in names:
            alike = [other for other in names if own[other] == own[name]]
            larger = self._larger([name])
            if not larger and len(alike) > 1 and self._larger(alike):
                raise ParingError(
                    f"the model needs the axes {name_some(alike)} to be of one size. Give them one name in "
                    "dynamic_axes, as in {a: {1: length}, b: {1: length}}"
                )
            found = self._smallest([name]) + larger
            if not found:
                raise ParingError(
                    f"the axis {name} cannot be made dynamic: the model runs at no other size that was tried"
                )
            yield from found
        if len(names) > 1:
            yield from self._smallest(names) + self._larger(names)[-1:]
        batches = [{BATCH: 1}, {BATCH: 3}] if BATCH in own else []
        yield from filter(self._runs_at, batches + self.candidate.suspect_sizes)

    def _fault(self, file: Runner, batches: Sequence[Inputs]) -> str | None:
        """Say what is wrong with the file on these batches, if anything is. Keep the errors that were measured."""
        try:
            self.error, self.explained = export_error(self.options.around(self.model), file, batches, half=self.half)
        except ParingError:
            raise
        except Exception as error:  # each runtime has errors of its own
            return f"does not run ({str(error)[:200]})"
        return _described(self.error, self.explained) if self.error > self.explained else None

    def _fits_the_file(self, inputs: Inputs) -> bool:
        """Return whether the inputs have the example's shapes, apart from the dynamic axes."""
        tensors = tensor_list(inputs)
        examples = tensor_list(self.axes.example)
        if [x.dim() for x in tensors] != [x.dim() for x in examples]:
            return False
        return all(
            size == example.shape[axis] or axis in dynamic
            for x, example, dynamic in zip(tensors, examples, self.axes.named, strict=True)
            for axis, size in enumerate(x.shape)
        )

    def _samples(self) -> list[Inputs]:
        """Return the real batches that have the form which the file declares, or else the example."""
        samples: list[Inputs] = []
        for batch in self.options.samples:
            if self._fits_the_file(batch):
                samples.append(batch)
            elif isinstance(batch, Tensor):
                samples += filter(self._fits_the_file, batch.split(1))
        return samples or [self._example_at({})]

    def _mend(self, agrees: FileTest) -> None:
        """Go on with a file that passes this test, if some operators in float make one."""
        self.candidate = self.candidate.mended(agrees) or self.candidate

    def _mend_for_one_sample(self, batch: Inputs) -> None:
        """Make the file answer a lone sample as it does in a batch, if some operators in float do that.

        OpenVINO has other kernels for a batch of one. Their mistakes can lie within what rounding explains.
        """
        if self.candidate.file.keeps_samples_apart or not isinstance(batch, Tensor) or len(batch) < 2:
            return
        if self.axes.named[0].get(0) != BATCH or not self._runs_at({BATCH: 1}):
            return
        few = batch[:_LONE_SAMPLES]
        tolerance = self.explained / 4

        def keeps_apart(predict: Callable[[Tensor], Any]) -> bool:
            together = first_tensor(predict(few)).flatten().float()
            alone = torch.cat([first_tensor(predict(sample)).flatten() for sample in few.split(1)]).float()
            return alone.shape == together.shape and bool((alone - together).norm() <= tolerance * together.norm())

        if not keeps_apart(self.candidate.file.predict) and keeps_apart(partial(probe, self.model)):
            self._mend(lambda file: keeps_apart(file.predict))

    def _require_same_on_blanks(self) -> None:
        """Check an input of zeros and a constant one, as padding and silence are. Small constants decide there.

        Such an input is passed over if the model itself is unsteady on it, as one is that ranks equal scores.
        """
        model = self.options.around(self.model)
        example = self._example_at({})
        if not any(x.is_floating_point() for x in tensor_list(example)):
            return
        for name, value in _BLANKS.items():
            blank = _filled(example, value)
            if not runs(model, blank):
                return
            expected = probe(model, blank)
            nearby = probe(model, _filled(example, value, _FLOAT32_NOISE))
            if not expected.isfinite().all() or not expected.any() or not same_output(expected, nearby):
                continue
            error, explained = export_error(model, self.candidate.file, [blank], half=self.half)
            if error > _BLANK_LEEWAY * explained:
                raise WrongFileError(f"on an input of {name}, the file {_described(error, explained)}")

    def _fault_after_mending(self, batches: Sequence[Inputs]) -> str | None:
        """Mend the file if it is wrong on these batches and can be mended, and say what is still wrong with it."""
        if self._fault(self.candidate.file, batches) is None:
            return None
        self._mend(lambda file: self._fault(file, batches) is None)
        return self._fault(self.candidate.file, batches)

    def passed(self) -> tuple[UncheckedFile, Figures]:
        """Return a file that agrees with the model, and its figures."""
        self.candidate = self.make_file()
        if BATCH not in self.axes.sizes():
            warn("the file takes only the example's batch size, since the model does not run at another", stacklevel=4)
        self._make_right_at_every_size()

        samples = self._samples()
        self._mend_for_one_sample(samples[0])
        if fault := self._fault_after_mending(samples):
            raise WrongFileError(f"on real samples, the file {fault}")
        self._require_same_on_blanks()

        stored = self.candidate.nonzeros()
        if broken := broken_patterns(self.model, stored):
            raise WrongFileError(f"the file lacks the pruning pattern of {name_some(broken)}")
        sparsity = stored_sparsity(self.model, stored)
        return self.candidate, {"error": self.error, "explained_error": self.explained, "sparsity": sparsity}

    def _make_right_at_every_size(self) -> None:
        """Make the file agree on the example at each size. A batch or sequence axis that fails is made static."""
        own = self.axes.sizes()
        fault = self._fault_after_mending([self._example_at({})])
        if fault is None:
            trials: Iterable[Sizes] = self._other_sizes()
        elif BATCH in own and self._fault(self.candidate.file, [self._example_at({BATCH: 2})]) is None:
            trials = [{BATCH: own[BATCH]}]  # the file is right at the traced batch size, so that axis is at fault
        else:
            raise WrongFileError(f"on the example, the file {fault}")

        for sizes in trials:
            fault = self._fault_after_mending([self._example_at(sizes)])
            if fault is None:
                continue
            name = next((name for name in sizes if name != BATCH), BATCH)
            cause = f"at a size of {sizes[name]} it {fault}"
            if name not in (BATCH, SEQUENCE):
                raise WrongFileError(f"the axis {name} cannot be made dynamic: {cause}")
            warn(f"the file takes only the example's {name} size, since {cause}", stacklevel=5)
            self.axes.named = [
                {axis: label for axis, label in named.items() if label != name} for named in self.axes.named
            ]
            self.candidate = self.make_file()
            self._make_right_at_every_size()
            return
