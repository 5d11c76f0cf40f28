"""Going through a model layer by layer, for about the cost of one pass, and with no need to trace it.

The model's own forward runs each time, but the modules that have finished do not. Those whose values are still
needed give them from a spool, and the others give placeholders that hold no values and cost no work.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from paring.errors import NEVER_THE_MODELS, warn
from paring.graph.calls import call, flat_output, same_output
from paring.graph.inputs import Inputs
from paring.graph.placeholders import Absent, filled, outline, placeholders_in, sources_of
from paring.graph.spool import Spool
from paring.graph.trees import Call, map_tensors, tensor_list, tensors_in

_MANY_LAYERS = 20  # from which a pass for each layer takes long enough to be worth a warning
_NOT_KEPT = "a value that is needed was not kept"
_Run = Callable[[], Any]
"""Runs a module's own forward, on the arguments that it was called with."""
_Handler = Callable[[nn.Module, _Run, Call], Any]
"""Gives the output of a module's call, in place of its forward."""
_HANDLER: ContextVar[_Handler | None] = ContextVar("handler", default=None)
"""The handler of the pass that this thread is in."""


def _warn_of_slowness(layers: int, cause: str) -> None:
    if layers >= _MANY_LAYERS:
        message = f"calibration runs the model from its start for each layer, which is exact but slow ({cause[:200]})"
        warn(message)


def _cloned(tree: Any) -> Any:
    return map_tensors(lambda _, tensor: tensor.clone(), filled(tree))


class Stop(BaseException):
    """Ends a forward pass that has given what was wanted."""


@dataclass
class _Visit:
    """One call of a module. Calls are numbered as they begin, and those inside this one come before `end`."""

    module: nn.Module
    end: int = 0


@dataclass
class _State:
    """How far one batch has come: the calls before `cut` have finished, and `held` has what is still needed of them.

    An output's tensors are under its call's number, and an argument under that number and its path.
    """

    cut: int = 0
    held: dict[object, Any] = field(default_factory=dict)

    def recall(self, index: int, given: Call, output_outline: Any) -> Any:
        """Return the output of a finished call as far as it is held, and give its held arguments their values."""
        for path, x in tensors_in(given).items():
            if (index, path) in self.held and isinstance(x, Absent):
                x.value = self.held[index, path].clone()
        output = _cloned(self.held.get(index, {}))
        return map_tensors(output.get, outline(output_outline))


class Walker:
    """Gives each of `layers` its inputs in the model as it is by then, so a layer may be changed once it has had them.

    The walk is first tried on two samples. Where it would not give the model's own output, as when a module leaves a
    value for another in an attribute, every layer gets a pass from the start instead, and so does a batch that takes
    another path. The caller sets the mode and switches gradients off.

    Without `memory_mb`, held values beyond 256 MB wait in `scratch`. With it, none go to disk: where they would take
    more than that, the walk stays at an earlier layer and recomputes from there.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Sequence[Inputs],
        layers: Collection[nn.Module],
        scratch: Path | None = None,
        memory_mb: float = math.inf,
    ) -> None:
        self.model = model
        self.scratch = scratch
        self.memory_mb = math.inf  # while the walk is tried
        self.visits: list[_Visit] = []
        self.needed: dict[int, frozenset[object]] = {}
        """For each place at which the walk can be cut, what must be held there."""
        self.first: dict[nn.Module, int] = {}
        """The number of each module's first call."""
        self.last: dict[nn.Module, int] = {}
        with self._intercepted():
            self._plan(batches, layers)
        self.memory_mb = memory_mb
        self._rewind(batches)

    def _rewind(self, batches: Sequence[Inputs]) -> None:
        """Start the walk anew, on these batches."""
        self.batches = batches
        self.cut = 0
        self.states: Sequence[_State | None] = [_State() for _ in range(len(batches))]
        """None for a batch that could not be replayed."""
        self.outlines: list[dict[int, Any]] = [{} for _ in range(len(batches))]

    @contextmanager
    def _intercepted(self) -> Iterator[None]:
        """Send the calls of every inner module to the handler, whenever there is one."""

        def intercept(module: nn.Module) -> Callable[..., Any]:
            forward = module.forward

            @wraps(forward)
            def handled(*args: Any, **kwargs: Any) -> Any:
                handle = _HANDLER.get()
                if handle is None:
                    return forward(*args, **kwargs)
                return handle(module, lambda: forward(*args, **kwargs), Call(*args, **kwargs))

            return handled

        own = {module: vars(module).get("forward") for module in self.model.modules() if module is not self.model}
        for module in own:
            vars(module)["forward"] = intercept(module)
        try:
            yield
        finally:
            for module, forward in own.items():
                vars(module).pop("forward")
                if forward is not None:
                    vars(module)["forward"] = forward

    def _call(self, inputs: Inputs, handle: _Handler | None) -> Any:
        """Call the model with `handle` in place of its modules. Return None if that stops the pass."""
        _HANDLER.set(handle)
        try:
            with suppress(Stop):
                return call(self.model, inputs)
        finally:
            _HANDLER.set(None)

    def _follow(self, inputs: Inputs, visit: Callable[[int, _Run, Call], Any]) -> Any:
        """Call the model, and let `visit` decide whether each call runs."""
        position = 0

        def handle(module: nn.Module, run: _Run, given: Call) -> Any:
            nonlocal position
            index = position
            if index >= len(self.visits) or self.visits[index].module is not module:
                raise RuntimeError("the model takes another path")
            position += 1
            output = visit(index, run, given)
            position = self.visits[index].end
            return output

        return self._call(inputs, handle)

    def _plan(self, batches: Sequence[Inputs], layers: Collection[nn.Module]) -> None:
        """Find the places at which the walk can be cut, and keep them if a trial gives the model's own output."""
        example = batches[0]
        pair = list(example[:2].split(1)) if isinstance(example, Tensor) else [example, batches[-1]]
        cause = "its modules pass values to each other outside their arguments"
        try:
            expected = self._find_cuts(pair[0], layers)
            if same_output(expected, self._walked_output(pair)):
                return
        except NEVER_THE_MODELS:
            raise
        except Exception as error:  # the forward is the user's code, and may not take a single sample
            cause = f"{type(error).__name__}: {error}"
        self.needed = {}
        _warn_of_slowness(len(layers), cause)

    def _find_cuts(self, example: Inputs, layers: Collection[nn.Module]) -> Tensor:
        """Record the model's calls on `example`, and what must be held before each layer. Return the model's output."""
        outlines = {}

        def record(module: nn.Module, run: _Run, _: Call) -> Any:
            index = len(self.visits)
            self.visits.append(_Visit(module))
            output = run()
            self.visits[index].end = len(self.visits)
            outlines[index] = outline(output)
            return output

        output = flat_output(self._call(example, record))
        for index, visit in enumerate(self.visits):
            self.first.setdefault(visit.module, index)
            self.last[visit.module] = index
        for cut in sorted(self.first[layer] for layer in layers if layer in self.first):
            try:
                self.needed[cut] = self._needed_at(cut, example, outlines)
            except NEVER_THE_MODELS:
                raise
            except Exception:  # the forward is the user's code, run on placeholders
                continue  # it looks at values around this place, so the walk is cut at an earlier one
        return output

    def _walked_output(self, batches: Sequence[Inputs]) -> Tensor:
        """Walk the batches through every cut, and return the model's output for the first one."""
        self._rewind(batches)
        for cut in self.needed:
            for _ in self._walk(self.visits[cut].module, cut, cut, strict=True):
                pass
        return flat_output(self._finish(0, self.states[0] or _State()))

    def _needed_at(self, cut: int, example: Inputs, outlines: dict[int, Any]) -> frozenset[object]:
        """Return the earlier values that reach the calls from `cut` on. Only the modules around `cut` run."""
        needed: set[object] = set()

        def visit(index: int, run: _Run, given: Call) -> Any:
            if index < cut < self.visits[index].end:
                return run()
            if index >= cut:
                needed.update(sources_of(given))
                return outline(outlines[index])
            for path, x in tensors_in(given).items():
                if isinstance(x, Absent) and len(x.sources) > 1:  # holding a sum saves holding all its terms
                    x.sources = frozenset([(index, path)])
            return outline(outlines[index], frozenset([index]))

        return frozenset(sources_of(self._follow(example, visit)) | needed)

    def _replay(self, batch: int, state: _State, cut: int, layer: nn.Module) -> tuple[list[Call], _State]:
        """Go on from `state` to the last call of `layer`. Return its calls, and the state at `cut`."""
        calls = []
        outlines = self.outlines[batch]
        needed = self.needed.get(cut, frozenset())
        moved = _State(cut, {key: value for key, value in state.held.items() if key in needed})

        def visit(index: int, run: _Run, given: Call) -> Any:
            if self.visits[index].end <= state.cut:
                return state.recall(index, given, outlines[index])
            if self.visits[index].module is layer:
                if index == self.last[layer]:
                    calls.append(filled(given))
                    raise Stop
                calls.append(_cloned(given))
            output = run()
            if index not in outlines:
                outlines[index] = outline(output)
            for path, x in tensors_in(given).items():
                if (index, path) in needed:
                    moved.held[index, path] = _cloned(x)
            if index in needed:  # a part that is absent by now is one that nothing reads, as of a backbone's levels
                present = {path: x for path, x in tensors_in(filled(output)).items() if not isinstance(x, Absent)}
                moved.held[index] = _cloned(present)
            return output

        self._follow(self.batches[batch], visit)
        if not calls or placeholders_in([calls, moved.held]):
            raise RuntimeError(_NOT_KEPT)
        return calls, moved

    def _finish(self, batch: int, state: _State) -> Any:
        """Go on from `state` to the model's output."""

        def visit(index: int, run: _Run, given: Call) -> Any:
            if self.visits[index].end <= state.cut:
                return state.recall(index, given, self.outlines[batch][index])
            return run()

        output = filled(self._follow(self.batches[batch], visit))
        if placeholders_in(output):
            raise RuntimeError(_NOT_KEPT)
        return output

    def _output(self, batch: int) -> Any:
        state = self.states[batch]
        if state is not None and state.cut:
            # A changed layer may send the model down another path. A fault of its own shows again in the whole pass.
            with suppress(Exception):
                return self._finish(batch, state)
        return self._call(self.batches[batch], None)

    def _from_start(self, batch: int, layer: nn.Module) -> list[Call]:
        """Return the layer's calls in a whole pass of the model over one batch."""
        calls: list[Call] = []
        with layer.register_forward_pre_hook(
            lambda _, args, kwargs: calls.append(_cloned(Call(*args, **kwargs))), with_kwargs=True
        ):
            call(self.model, self.batches[batch])
        return calls

    def _fits(self, state: _State | None) -> bool:
        """Return whether as much as one batch's state can be held for every batch."""
        return sum(x.nbytes for x in tensor_list(state)) * len(self.batches) <= self.memory_mb * 2**20

    def _walk(self, layer: nn.Module, first: int, cut: int, *, strict: bool = False) -> Iterator[Call]:
        """Yield the layer's calls, which begin at number `first`, in every batch, and move each on to `cut`.

        A batch that cannot be replayed gets a pass from the start or, with `strict`, raises.
        """
        states: Any = Spool((), self.scratch) if self.memory_mb == math.inf else []
        for batch in range(len(self.batches)):
            state = self.states[batch]
            calls = None
            if state is not None and self.needed and first >= state.cut:
                try:
                    calls, state = self._replay(batch, state, cut, layer)
                except Exception as error:  # a fault of the model's own shows again in the pass from the start
                    if strict or isinstance(error, NEVER_THE_MODELS):
                        raise
                    _warn_of_slowness(len(self.needed), f"{type(error).__name__}: {error}")
                    state = None
            if batch == 0 and cut != self.cut and not self._fits(state):
                del self.needed[cut]
                cut = self.cut
            if cut != self.cut:
                states.append(state)
            yield from self._from_start(batch, layer) if calls is None else calls
        if cut != self.cut:
            self.states = states
            self.cut = cut

    def calls(self, layer: nn.Module) -> Iterator[Call]:
        """Yield each call of `layer`, in every batch. Going back to an earlier layer starts the walk anew."""
        first = self.first.get(layer, -1)
        if 0 <= first < self.cut:
            self._rewind(self.batches)
        cut = max(first, self.cut) if first in self.needed else self.cut
        with self._intercepted():
            yield from self._walk(layer, first, cut)

    def advance(self, layer: nn.Module | None) -> None:
        """Move to the first call of `layer`, or as near before it as the walk can. None stands for the start."""
        first = self.first.get(layer, 0) if layer else 0
        if first < self.cut:
            self._rewind(self.batches)
        cut = max((cut for cut in self.needed if cut <= first), default=0)
        if cut > self.cut:
            for _ in self.calls(self.visits[cut].module):
                if cut not in self.needed:  # its values have turned out not to fit
                    break

    @contextmanager
    def resumed(self) -> Iterator[Callable[[int], Any]]:
        """Give a function that runs the batch of a number from where the walk is, and returns the model's output.

        Threads may call it at the same time. A hook may end the pass by raising `Stop`, and it then returns None.
        """
        with self._intercepted():
            yield self._output
