"""The check that comes before a file is written: it must agree with the model, on real samples and at every size.

`Sizes` give a size to some of the inputs' dynamic axes, as in {"batch": 1, "length": 48}. `axes.named` has the names of
those axes for each input, by their positions, as in [{0: "batch", 1: "length"}].

To mend a file is to leave some of its operators in float, because the runtime computes them wrongly on integers.
"""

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
from paring.targets.agreement import disagreement, export_error
from paring.targets.graphs import ExportOptions, Sizes
from paring.targets.patterns import broken_patterns, stored_sparsity
from paring.targets.runner import Runner

FileTest = Callable[[Runner], bool]
"""Says whether an open file is right."""
_LARGEST_USUAL_BATCH = 8  # the most samples in a check that is not about the batch size
_LONE_SAMPLES = 4  # this many real samples are also run one at a time
_SMALL_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # tried for a dynamic axis, in this order
# A blank is an input that holds one value everywhere. The constant 0.3 is a level of no usual quantizer.
_BLANKS = {"zeros": 0.0, "one constant": 0.3}
_FLOAT32_NOISE = 1e-7  # about the rounding of float32
# A blank may have this many times the usual error. All its values round the same way, so their errors do not cancel.
_BLANK_LEEWAY = 5


def _filled(example: Call, value: float, noise: float = 0.0) -> Call:
    """Return the example with `value` in each floating-point tensor, give or take `noise`."""

    def fill(x: Tensor) -> Tensor:
        # The sines of 0, 1, 2 and so on scatter between -1 and 1, without drawing on a random generator.
        return value + noise * torch.arange(x.numel(), device=x.device).sin().reshape(x.shape).to(x.dtype)

    return map_floats(fill, example)  # type: ignore[no-any-return]


@dataclass
class UncheckedFile:
    """A file that has not been checked yet."""

    content: bytes
    file: Runner
    nonzeros: Callable[[], NamedTensors]
    """Gives, for each stored weight, where it is not zero."""
    suspect_sizes: list[Sizes]
    """Sizes at which the forward may take another path than the traced one."""
    mended: "Callable[[FileTest], UncheckedFile | None]" = lambda agrees: None
    """Takes a test, and returns a copy of the file that passes it by leaving some operators in float, or None."""


@dataclass
class Gate:
    """Checks a file against `model`, which is the model that the user evaluates. `checked_file` runs all the checks.

    `make_file` exports the model with the dynamic axes that `axes` has at that moment. The gate calls it again after
    making an axis static. With `half`, the file computes in 16 bits.
    """

    model: nn.Module
    axes: Axes
    options: ExportOptions
    make_file: Callable[[], UncheckedFile]
    half: bool = False
    candidate: UncheckedFile = field(init=False)
    """The file that is being checked."""
    error: float = field(init=False)
    """The file's relative error in the last call of `_fault`."""
    explained: float = field(init=False)
    """The largest error that rounding explained in that call."""

    def _example_at(self, sizes: Sizes) -> Call:
        """Return the example with these sizes along its named axes, and by default with a small batch."""
        batch = max(self.axes.sizes().get(BATCH, 2), 2)  # the example's batch size, but at least two samples
        return self.axes.resized({BATCH: min(batch, _LARGEST_USUAL_BATCH), **sizes})

    def _runs_at(self, sizes: Sizes) -> bool:
        """Return whether the model itself, not the file, runs without an error at these sizes."""
        return runs(self.model, self._example_at(sizes))

    def _smallest_sizes(self, names: Sequence[str]) -> Sizes | None:
        """Return these axes at the smallest common size that the model runs at, if one is below the example's."""
        limit = min(self.axes.sizes()[name] for name in names)
        for size in _SMALL_SIZES:
            sizes = dict.fromkeys(names, size)
            if size < limit and self._runs_at(sizes):
                return sizes
        return None

    def _larger_sizes(self, names: Sequence[str]) -> list[Sizes]:
        """Return sizes of these axes above the example's at which the model runs, up to the declared largest size.

        An irregular size is tried, which is 1.5 times the example's plus one. Twice the example's is tried too, since a
        model may need a length that its strides divide.
        """
        example_sizes = self.axes.sizes()
        wanted = [
            {name: example_sizes[name] * 3 // 2 + 1 for name in names},
            {name: 2 * example_sizes[name] for name in names},
        ]
        largest = self.options.largest  # the largest size that the file must take, for the axes where that is known
        if declared := {name: largest[name] for name in names if name in largest}:
            wanted = [sizes for sizes in wanted if all(sizes[name] < most for name, most in declared.items())]
            wanted.append({**declared, BATCH: 1})  # the largest size itself is checked with a single sample
        return list(filter(self._runs_at, wanted))

    def _other_sizes(self) -> Iterator[Sizes]:
        """Yield the sizes, other than the example's, at which the file is to be checked.

        First each dynamic axis changes alone, and then all of them change together. After those come small batches, and
        the sizes at which the forward may take another path. Raise if the model cannot change an axis at all.
        """
        example_sizes = self.axes.sizes()
        names = self.axes.besides_batch()
        for name in names:
            equal_axes = [other for other in names if example_sizes[other] == example_sizes[name]]
            larger = self._larger_sizes([name])
            if not larger and self._larger_sizes(equal_axes):  # the axis can grow only together with others
                raise ParingError(
                    f"the model needs the axes {name_some(equal_axes)} to be of one size. Give them one name in "
                    "dynamic_axes, as in {a: {1: length}, b: {1: length}}"
                )
            smallest = self._smallest_sizes([name])
            trials = larger if smallest is None else [smallest, *larger]
            if not trials:
                raise ParingError(
                    f"the axis {name} cannot be made dynamic: the model runs at no other size that was tried"
                )
            yield from trials
        if len(names) > 1:
            smallest = self._smallest_sizes(names)
            larger = self._larger_sizes(names)
            if smallest is not None:
                yield smallest
            if larger:
                yield larger[-1]  # only the largest
        batches = [{BATCH: 1}, {BATCH: 3}] if BATCH in example_sizes else []  # either side of the traced size, 2
        yield from filter(self._runs_at, batches + self.candidate.suspect_sizes)

    def _fault(self, file: Runner, batches: Sequence[Inputs]) -> str | None:
        """Say what is wrong with the file on these batches, or return None if nothing is.

        The measured errors are left in `self.error` and `self.explained`, where later steps read them.
        """
        try:
            # `around` adds any wrapper that the file has.
            self.error, self.explained = export_error(self.options.around(self.model), file, batches, half=self.half)
        except ParingError:
            raise
        except Exception as error:  # each runtime has errors of its own
            return f"does not run ({str(error)[:200]})"
        return disagreement(self.error, self.explained) if self.error > self.explained else None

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
        """Return the real batches whose shapes the file accepts, or the example if there are none.

        A batch that does not fit as a whole is split into single samples, which may fit.
        """
        samples: list[Inputs] = []
        for batch in self.options.samples:
            if self._fits_the_file(batch):
                samples.append(batch)
            elif isinstance(batch, Tensor):
                samples += filter(self._fits_the_file, batch.split(1))
        return samples or [self._example_at({})]

    def _mend(self, agrees: FileTest) -> None:
        """Replace the candidate by a file that passes this test, if leaving some operators in float achieves that."""
        self.candidate = self.candidate.mended(agrees) or self.candidate

    def _mend_for_one_sample(self, batch: Inputs) -> None:
        """Mend the file if it gives a sample another output alone than within a batch, although the model does not.

        OpenVINO has other kernels for a batch of one. Their mistakes can lie within what rounding explains, so the
        comparison with the model would miss them.
        """
        if not isinstance(batch, Tensor) or len(batch) < 2:
            return
        # `named[0].get(0)` is the name of the first input's first axis, or None if that axis is static.
        if self.axes.named[0].get(0) != BATCH or not self._runs_at({BATCH: 1}):
            return  # the file or the model cannot take a single sample
        few = batch[:_LONE_SAMPLES]
        tolerance = self.explained / 4  # stricter than the comparison with the model

        def is_same_alone(predict: Callable[[Tensor], Any]) -> bool:
            together = first_tensor(predict(few)).flatten().float()
            alone = torch.cat([first_tensor(predict(sample)).flatten() for sample in few.split(1)]).float()
            return alone.shape == together.shape and bool((alone - together).norm() <= tolerance * together.norm())

        if not is_same_alone(self.candidate.file.predict) and is_same_alone(partial(probe, self.model)):
            self._mend(lambda file: is_same_alone(file.predict))

    def _require_same_on_blanks(self) -> None:
        """Check the file on an input of zeros and on a constant input, such as padding and silence are.

        On such inputs, the model's small constants, such as the epsilon of a norm, decide the output. An input is
        skipped if a trace of noise changes the model's own output, as happens when the model ranks equal scores.
        """
        model = self.options.around(self.model)
        example = self._example_at({})
        if not any(x.is_floating_point() for x in tensor_list(example)):
            return
        for name, value in _BLANKS.items():
            blank = _filled(example, value)
            if not runs(model, blank):
                return
            expected = probe(model, blank)  # all the model's outputs, as one vector
            nearby = probe(model, _filled(example, value, noise=_FLOAT32_NOISE))
            # No relative error can be measured against an output that is not finite, or is all zeros.
            is_measurable = expected.isfinite().all() and expected.any()
            if not is_measurable or not same_output(expected, nearby):
                continue
            error, explained = export_error(model, self.candidate.file, [blank], half=self.half)
            if error > _BLANK_LEEWAY * explained:
                raise WrongFileError(f"on an input of {name}, the file {disagreement(error, explained)}")

    def _fault_after_mending(self, batches: Sequence[Inputs]) -> str | None:
        """Mend the file if it is wrong on these batches and can be mended, and say what is still wrong with it."""
        if self._fault(self.candidate.file, batches) is None:
            return None
        self._mend(lambda file: self._fault(file, batches) is None)
        return self._fault(self.candidate.file, batches)

    def checked_file(self) -> tuple[UncheckedFile, Figures]:
        """Make the file and run every check. Return the file that passed and its figures, or raise."""
        self.candidate = self.make_file()
        if BATCH not in self.axes.sizes():
            # The `stacklevel` of each warning here points at the code that has called the export.
            warn("the file takes only the example's batch size, since the model does not run at another", stacklevel=4)
        self._make_right_at_every_size()

        samples = self._samples()
        self._mend_for_one_sample(samples[0])
        if fault := self._fault_after_mending(samples):
            raise WrongFileError(f"on real samples, the file {fault}")
        self._require_same_on_blanks()

        stored = self.candidate.nonzeros()
        if broken := broken_patterns(self.model, stored, self.options.unused_layers):
            raise WrongFileError(f"the file lacks the pruning pattern of {name_some(broken)}")
        sparsity = stored_sparsity(self.model, stored, self.options.unused_layers)
        return self.candidate, {"error": self.error, "explained_error": self.explained, "sparsity": sparsity}

    def _make_right_at_every_size(self) -> None:
        """Check the file on the example at each size, and mend it where that helps.

        If it stays wrong along the batch or the sequence axis, that axis is made static, and the check starts again
        with a new file. A fault along any other axis is an error.
        """
        example_sizes = self.axes.sizes()
        fault = self._fault_after_mending([self._example_at({})])
        if fault is None:
            trials: Iterable[Sizes] = self._other_sizes()
        elif BATCH in example_sizes and self._fault(self.candidate.file, [self._example_at({BATCH: 2})]) is None:
            # The file is right at the batch size at which it was traced, which is 2, so the batch axis is at fault.
            # The loop below meets that fault again, and makes the axis static.
            trials = [{BATCH: example_sizes[BATCH]}]
        else:
            raise WrongFileError(f"on the example, the file {fault}")

        for sizes in trials:
            fault = self._fault_after_mending([self._example_at(sizes)])
            if fault is None:
                continue
            # The batch axis gets the blame only if this trial has changed no other axis.
            blamed = next((name for name in sizes if name != BATCH), BATCH)
            cause = f"at a size of {sizes[blamed]} it {fault}"
            if blamed not in (BATCH, SEQUENCE):
                raise WrongFileError(f"the axis {blamed} cannot be made dynamic: {cause}")
            warn(f"the file takes only the example's {blamed} size, since {cause}", stacklevel=5)
            # An axis becomes static by losing its name.
            self.axes.named = [
                {axis: label for axis, label in named.items() if label != blamed} for named in self.axes.named
            ]
            self.candidate = self.make_file()
            self._make_right_at_every_size()
            return
