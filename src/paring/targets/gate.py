"""The one check before any file is written: it must agree with the model, on real samples and at every size."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from paring.errors import ParingError, ParingWarning, WrongFileError, name_some
from paring.graph.axes import BATCH, SEQUENCE, Axes, runs
from paring.graph.calls import probe, same_output
from paring.graph.inputs import Inputs
from paring.graph.trees import Call, first_tensor, map_tensors, tensors_in
from paring.records.summaries import Figures
from paring.targets.agreement import export_error
from paring.targets.graphs import ExportOptions
from paring.targets.patterns import broken_patterns, stored_sparsity
from paring.targets.runner import Runner

Content = TypeVar("Content")
Sizes = dict[str, int]
_ALONE = 4  # samples that are also run one at a time
_SMALL = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


_CONSTANT = 0.3  # which lies on no usual grid
_SHAKE = 1e-7  # about the rounding of float32
_BLANK_LEEWAY = 5  # all values of a blank input round the same way, so their errors add up and do not cancel


def _filled(example: Call, value: float, noise: float) -> Call:
    """Return the example with `value` in each floating-point tensor, give or take `noise`."""

    def fill(_: object, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        return value + noise * torch.arange(x.numel(), device=x.device).sin().reshape(x.shape).to(x.dtype)

    filled: Call = map_tensors(fill, example)
    return filled


@dataclass
class UncheckedFile(Generic[Content]):
    """A file that has not been checked yet."""

    content: Content
    file: Runner
    nonzeros: Callable[[], dict[str, Tensor]]
    """Where each stored weight is not zero."""
    suspect_sizes: list[Sizes] = field(default_factory=list)
    """At which the forward may take another path than the traced one."""
    mended: "Callable[[Callable[[Runner], bool]], UncheckedFile[Content] | None]" = lambda agrees: None
    """Gives a draft that passes the test, if leaving some of the runtime's operators in float makes one."""


def _described(error: float, explained: float) -> str:
    if math.isinf(error):
        return "has outputs of other shapes than the model, or NaN in other places"
    return f"is {error:.1%} off, where rounding explains {explained:.1%}"


@dataclass
class Gate:
    """`model` is the one that the user evaluates. With `half`, the file computes in 16 bits."""

    model: nn.Module
    axes: Axes
    options: ExportOptions
    half: bool = False
    around: Callable[[nn.Module], nn.Module] = lambda model: model
    """Wraps the model as the file does."""

    def _at(self, sizes: Mapping[str, int]) -> Call:
        return self.axes.resized({BATCH: min(max(self.axes.sizes().get(BATCH, 2), 2), 8), **sizes})

    def _smallest(self, names: Sequence[str]) -> list[Sizes]:
        below = min(self.axes.sizes()[name] for name in names)
        options = (dict.fromkeys(names, size) for size in _SMALL if size < below)
        return next(([sizes] for sizes in options if runs(self.model, self._at(sizes))), [])

    def _larger(self, names: Sequence[str]) -> list[Sizes]:
        """A model may need a length that its strides divide, so there is an odd size and a multiple."""
        own = self.axes.sizes()
        wanted = [{name: own[name] * 3 // 2 + 1 for name in names}, {name: 2 * own[name] for name in names}]
        if declared := {name: self.options.largest[name] for name in names if name in self.options.largest}:
            wanted = [sizes for sizes in wanted if all(sizes[name] < most for name, most in declared.items())]
            wanted.append({**declared, BATCH: 1})
        return [sizes for sizes in wanted if runs(self.model, self._at(sizes))]

    def _other_sizes(self, draft: UncheckedFile[Content]) -> Iterator[Sizes]:
        names = [name for name in self.axes.sizes() if name != BATCH]
        for name in names:
            alike = [other for other in names if self.axes.sizes()[other] == self.axes.sizes()[name]]
            if not (larger := self._larger([name])) and len(alike) > 1 and self._larger(alike):
                raise ParingError(
                    f"the model needs the axes {name_some(alike)} to be of one size. Give them one name in "
                    "dynamic_axes, as in {a: {1: length}, b: {1: length}}"
                )
            if not (found := self._smallest([name]) + larger):
                raise ParingError(
                    f"the axis {name} cannot be made dynamic: the model runs at no other size that was tried"
                )
            yield from found
        if len(names) > 1:
            yield from self._smallest(names) + self._larger(names)[-1:]
        batches = [{BATCH: 1}, {BATCH: 3}] if BATCH in self.axes.sizes() else []
        yield from (sizes for sizes in (*batches, *draft.suspect_sizes) if runs(self.model, self._at(sizes)))

    def _fault(self, file: Runner, batches: Sequence[Inputs]) -> str | None:
        try:
            self.error, self.explained = export_error(self.around(self.model), file, batches, half=self.half)
        except ParingError:
            raise
        except Exception as error:  # each runtime has errors of its own
            return f"does not run ({str(error)[:200]})"
        return _described(self.error, self.explained) if self.error > self.explained else None

    def _samples(self) -> list[Inputs]:
        """The real batches that have the form which the file declares, or else the example."""
        shapes = [x.shape for x in tensors_in(self.axes.example).values()]

        def fits(inputs: Inputs) -> bool:
            tensors = list(tensors_in(inputs).values())
            return len(tensors) == len(shapes) and all(
                x.dim() == len(shape) and all(x.shape[a] == shape[a] or a in named for a in range(x.dim()))
                for x, shape, named in zip(tensors, shapes, self.axes.named, strict=True)
            )

        samples: list[Inputs] = []
        for batch in self.options.samples:
            parts = batch.split(1) if isinstance(batch, Tensor) and not fits(batch) else [batch]
            samples += filter(fits, parts)
        return samples or [self._at({})]

    def _same_for_one_sample(self, draft: UncheckedFile[Content], batch: Inputs) -> UncheckedFile[Content]:
        """Return a draft that answers a lone sample as it does in a batch, if some operators in float make it so.

        OpenVINO has other kernels for a batch of one. Their mistakes can lie within what rounding explains.
        """
        if draft.file.keeps_samples_apart or not isinstance(batch, Tensor) or len(batch) < 2:
            return draft
        if self.axes.named[0].get(0) != BATCH or not runs(self.model, self._at({BATCH: 1})):
            return draft
        few, most = batch[:_ALONE], self.explained / 4

        def keeps_apart(predict: Callable[[Tensor], Any]) -> bool:
            together = first_tensor(predict(few)).flatten().float()
            alone = torch.cat([first_tensor(predict(sample)).flatten() for sample in few.split(1)]).float()
            return alone.shape == together.shape and bool((alone - together).norm() <= most * together.norm())

        if keeps_apart(draft.file.predict) or not keeps_apart(partial(probe, self.model)):
            return draft
        return draft.mended(lambda file: keeps_apart(file.predict)) or draft

    def _require_same_on_blanks(self, file: Runner) -> None:
        """Check an input of zeros and a constant one, as padding and silence are. Small constants decide there.

        Such an input is passed over if the model itself is unsteady on it, as one is that ranks equal scores.
        """
        model, example = self.around(self.model), self._at({})
        for value, name in ((0.0, "zeros"), (_CONSTANT, "one constant")):
            blank, shaken = (_filled(example, value, noise) for noise in (0.0, _SHAKE))
            if not any(x.is_floating_point() for x in tensors_in(blank).values()) or not runs(model, blank):
                return
            expected, nearby = probe(model, blank), probe(model, shaken)
            if not expected.isfinite().all() or not expected.any() or not same_output(expected, nearby):
                continue
            error, explained = export_error(model, file, [blank], half=self.half)
            if error > _BLANK_LEEWAY * explained:
                raise WrongFileError(f"on an input of {name}, the file {_described(error, explained)}")

    def _mended(
        self, draft: UncheckedFile[Content], batches: Sequence[Inputs]
    ) -> tuple[UncheckedFile[Content], str | None]:
        if (fault := self._fault(draft.file, batches)) is None:
            return draft, None
        if (better := draft.mended(lambda file: self._fault(file, batches) is None)) is None:
            return draft, fault
        return better, self._fault(better.file, batches)

    def passed(self, draft_for: Callable[[Axes], UncheckedFile[Content]]) -> tuple[UncheckedFile[Content], Figures]:
        """A draft that agrees with the model, and its figures. A batch axis that does not work is made static."""
        draft = draft_for(self.axes)
        if BATCH not in self.axes.sizes():
            message = "the file takes only the example's batch size, since the model does not run at another"
            warnings.warn(message, ParingWarning, stacklevel=4)
        return self._checked(draft, draft_for)

    def _checked(
        self, draft: UncheckedFile[Content], draft_for: Callable[[Axes], UncheckedFile[Content]]
    ) -> tuple[UncheckedFile[Content], Figures]:
        draft, fault = self._mended(draft, [self._at({})])
        if fault is not None and (BATCH not in self.axes.sizes() or self._fault(draft.file, [self._at({BATCH: 2})])):
            raise WrongFileError(f"on the example, the file {fault}")
        for sizes in [{BATCH: self.axes.sizes()[BATCH]}] if fault else self._other_sizes(draft):
            draft, fault = self._mended(draft, [self._at(sizes)])
            if fault is None:
                continue
            name = next((name for name in sizes if name != BATCH), BATCH)
            cause = f"at a size of {sizes[name]} it {fault}"
            if name not in (BATCH, SEQUENCE):
                raise WrongFileError(f"the axis {name} cannot be made dynamic: {cause}")
            warnings.warn(f"the file takes only the example's {name} size, since {cause}", ParingWarning, stacklevel=5)
            self.axes.named = [{a: label for a, label in named.items() if label != name} for named in self.axes.named]
            return self._checked(draft_for(self.axes), draft_for)
        samples = self._samples()
        draft, fault = self._mended(self._same_for_one_sample(draft, samples[0]), samples)
        if fault is not None:
            raise WrongFileError(f"on real samples, the file {fault}")
        figures = {"error": self.error, "explained_error": self.explained}
        self._require_same_on_blanks(draft.file)
        with torch.no_grad():
            stored = draft.nonzeros()
            if broken := broken_patterns(self.model, stored):
                raise WrongFileError(f"the file lacks the pruning pattern of {name_some(broken)}")
            return draft, {**figures, "sparsity": stored_sparsity(self.model, stored)}
