"""The block walker: the inputs of one layer after another, for about one pass through a model that need not be traced.

The model's own forward runs each time, but the modules that have finished do not. Those whose values are still
needed give them from a spool, and the others give placeholders that hold no values and cost no work.
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from paring.errors import NEVER_THE_MODELS, ParingWarning
from paring.graph.calls import call, flat_output, same_output
from paring.graph.inputs import Inputs
from paring.graph.placeholders import Absent, filled, outline, sources_of
from paring.graph.spool import Spool
from paring.graph.trees import Call, map_tensors, tensors_in

_MANY_LAYERS = 20  # from which a pass for each layer takes long enough to be worth a word


def _warn_of_slowness(layers: int, cause: str) -> None:
    if layers >= _MANY_LAYERS:
        message = f"calibration runs the model from its start for each layer, which is exact but slow ({cause[:200]})"
        warnings.warn(message, ParingWarning, stacklevel=1)


def _cloned(tree: Any) -> Any:
    return map_tensors(lambda _, tensor: tensor.clone(), filled(tree))


class _Stop(BaseException):
    """Ends a forward pass that has given what was wanted."""


@dataclass
class _Visit:
    """One call of a module. Calls are numbered as they begin, and those inside this one come before `end`."""

    module: nn.Module
    end: int = 0


@dataclass
class _State:
    """Of one batch: the calls before `cut` have finished, and `held` has what is still needed of them.

    An output's tensors are under its call's number, and an argument under that number and its path.
    """

    cut: int = 0
    held: dict[object, Any] = field(default_factory=dict)


class Walker:
    """Gives each of `layers` its inputs in the model as it is by then, so a layer may be changed once it has had them.

    The walk is first tried on two samples. Where it would not give the model's own output, as when a module leaves a
    value for another in an attribute, every layer gets a pass from the start instead, and so does a batch that takes
    another path. The caller sets the mode and switches gradients off.
    """

    def __init__(
        self, model: nn.Module, batches: Sequence[Inputs], layers: Collection[nn.Module], scratch: Path | None = None
    ) -> None:
        self.model, self.scratch = model, scratch
        self.handle: Callable[[nn.Module, Callable[[], Any], Call], Any] | None = None
        self.visits: list[_Visit] = []
        self.needed: dict[int, frozenset[object]] = {}
        """For each place at which the walk can be cut, what must be held there."""
        self.first: dict[nn.Module, int] = {}
        self.last: dict[nn.Module, int] = {}
        with self._intercepted():
            self._plan(batches, layers)
        self._rewind(batches)

    def _rewind(self, batches: Sequence[Inputs]) -> None:
        self.batches, self.cut = batches, 0
        self.states: Sequence[_State | None] = [_State() for _ in range(len(batches))]
        self.outlines: list[dict[int, Any]] = [{} for _ in range(len(batches))]

    @contextmanager
    def _intercepted(self) -> Iterator[None]:
        def intercept(module: nn.Module) -> Callable[..., Any]:
            @wraps(forward := module.forward)
            def handled(*args: Any, **kwargs: Any) -> Any:
                if self.handle is None:
                    return forward(*args, **kwargs)
                return self.handle(module, lambda: forward(*args, **kwargs), Call(*args, **kwargs))

            return handled

        own = {module: vars(module).get("forward") for module in self.model.modules() if module is not self.model}
        for module in own:
            vars(module)["forward"] = intercept(module)
        try:
            yield
        finally:
            for module, forward in own.items():
                vars(module).pop("forward")
                vars(module).update({} if forward is None else {"forward": forward})

    def _call(self, inputs: Inputs, handle: Callable[[nn.Module, Callable[[], Any], Call], Any]) -> Any:
        self.handle = handle
        try:
            with suppress(_Stop):
                return call(self.model, inputs)
        finally:
            self.handle = None

    def _follow(self, inputs: Inputs, visit: Callable[[int, Callable[[], Any], Call], Any]) -> Any:
        """Call the model, and let `visit` decide whether each call runs."""
        position = 0

        def handle(module: nn.Module, run: Callable[[], Any], given: Call) -> Any:
            nonlocal position
            if (index := position) >= len(self.visits) or self.visits[index].module is not module:
                raise RuntimeError("the model takes another path")
            position += 1
            output = visit(index, run, given)
            position = self.visits[index].end
            return output

        return self._call(inputs, handle)

    def _plan(self, batches: Sequence[Inputs], layers: Collection[nn.Module]) -> None:
        example, outlines = batches[0], {}
        pair = list(example[:2].split(1)) if isinstance(example, Tensor) else [example, batches[-1]]

        def record(module: nn.Module, run: Callable[[], Any], _: Call) -> Any:
            index = len(self.visits)
            self.visits.append(visit := _Visit(module))
            output, visit.end = run(), len(self.visits)
            outlines[index] = outline(output)
            return output

        cause = "its modules pass values to each other outside their arguments"
        try:
            expected = flat_output(self._call(pair[0], record))
            for index, visit in enumerate(self.visits):
                self.first.setdefault(visit.module, index)
                self.last[visit.module] = index
            for cut in sorted(self.first[layer] for layer in layers if layer in self.first):
                if (needed := self._needed_if_known(cut, pair[0], outlines)) is not None:
                    self.needed[cut] = needed
            self._rewind(pair)
            for cut in self.needed:
                for _ in self._walk(self.visits[cut].module, cut, cut, strict=True):
                    pass
            ending = self._replay(0, self.states[0] or _State(), len(self.visits), None)[0]
            if same_output(expected, flat_output(filled(ending))):
                return
        except NEVER_THE_MODELS:
            raise
        except Exception as error:  # the forward is the user's code, and may not take a single sample
            cause = f"{type(error).__name__}: {error}"
        self.needed = {}
        _warn_of_slowness(len(layers), cause)

    def _needed_if_known(self, cut: int, example: Inputs, outlines: dict[int, Any]) -> frozenset[object] | None:
        """Return None if the forward looks at values around this place. The walk is then cut at an earlier one."""
        try:
            return self._needed_at(cut, example, outlines)
        except NEVER_THE_MODELS:
            raise
        except Exception:  # the forward is the user's code, run on placeholders
            return None

    def _needed_at(self, cut: int, example: Inputs, outlines: dict[int, Any]) -> frozenset[object]:
        """Run nothing but the modules around `cut`, and see which earlier outputs reach the later calls."""
        needed: set[object] = set()

        def visit(index: int, run: Callable[[], Any], given: Call) -> Any:
            if index < cut < self.visits[index].end:
                return run()
            needed.update(sources_of(given) if index >= cut else ())
            for path, x in tensors_in(given).items():
                if index < cut and isinstance(x, Absent) and len(x.sources) > 1:  # a sum, which saves all its terms
                    x.sources = frozenset([(index, path)])
            return outline(outlines[index], frozenset([index] if index < cut else []))

        return frozenset(sources_of(self._follow(example, visit)) | needed)

    def _replay(self, batch: int, state: _State, cut: int, layer: nn.Module | None) -> tuple[Any, list[Call], _State]:
        """Go on from `state`, to the last call of `layer`: the output, the layer's calls and the state at `cut`."""
        calls, outlines, needed = [], self.outlines[batch], self.needed.get(cut, frozenset())
        moved = _State(cut, {index: output for index, output in state.held.items() if index in needed})

        def visit(index: int, run: Callable[[], Any], given: Call) -> Any:
            if self.visits[index].end <= state.cut:
                for path, x in tensors_in(given).items():
                    if (index, path) in state.held and isinstance(x, Absent):
                        x.value = state.held[index, path].clone()
                held = _cloned(state.held.get(index, {}))
                return map_tensors(lambda path, x: held.get(path, x), outline(outlines[index]))
            if self.visits[index].module is layer:
                calls.append(filled(given) if index == self.last[layer] else _cloned(given))
                if index == self.last[layer]:
                    raise _Stop
            output = run()
            if index not in outlines:
                outlines[index] = outline(output)
            values: dict[object, Any] = {(index, path): x for path, x in tensors_in(given).items()}
            if index in needed:  # a part that is absent by now is one that nothing reads, as of a backbone's levels
                values[index] = {p: x for p, x in tensors_in(filled(output)).items() if not isinstance(x, Absent)}
            moved.held.update({key: _cloned(value) for key, value in values.items() if key in needed})
            return output

        output = self._follow(self.batches[batch], visit)
        if any(isinstance(x, Absent) for x in tensors_in([calls, moved.held]).values()) or (layer and not calls):
            raise RuntimeError("a value that is needed was not kept")
        return output, calls, moved

    def _from_start(self, batch: int, layer: nn.Module) -> list[Call]:
        calls: list[Call] = []
        hook = layer.register_forward_pre_hook(lambda _, a, k: calls.append(_cloned(Call(*a, **k))), with_kwargs=True)
        try:
            call(self.model, self.batches[batch])
        finally:
            hook.remove()
        return calls

    def _walk(self, layer: nn.Module, first: int, cut: int, *, strict: bool = False) -> Iterator[Call]:
        states: Spool[_State | None] = Spool((), self.scratch)
        for batch in range(len(self.batches)):
            state, calls = self.states[batch], None
            if state is not None and self.needed and first >= state.cut:
                try:
                    _, calls, state = self._replay(batch, state, cut, layer)
                except Exception as error:  # a fault of the model's own shows again in the pass from the start
                    if strict or isinstance(error, NEVER_THE_MODELS):
                        raise
                    _warn_of_slowness(len(self.needed), f"{type(error).__name__}: {error}")
                    state = None
            if cut != self.cut:
                states.append(state)
            yield from self._from_start(batch, layer) if calls is None else calls
        if cut != self.cut:
            self.states, self.cut = states, cut

    def calls(self, layer: nn.Module) -> Iterator[Call]:
        """Each call of `layer`, in every batch. Going back to an earlier layer starts the walk anew."""
        if 0 <= (first := self.first.get(layer, -1)) < self.cut:
            self._rewind(self.batches)
        with self._intercepted():
            yield from self._walk(layer, first, first if first in self.needed and first > self.cut else self.cut)
