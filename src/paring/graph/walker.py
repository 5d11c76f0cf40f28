"""Going through a model layer by layer, for about the cost of one pass, and with no need to trace it.

The model's own forward runs again for each layer, but the modules that have already finished are skipped. If the output
of a skipped module is still needed, it was stored, in memory or on disk. Otherwise the module returns placeholders
(`Absent`), which hold no values and cost no work. An outline is an output with placeholders in place of its tensors.

The calls of modules in one pass are numbered in the order in which they begin. A `cut` is such a number: the calls that
end before it have finished, and the walk goes on from there.

Take a model that computes `c(b(a(x)))`, so that `a`, `b` and `c` are the calls 0, 1 and 2. At cut 2, only the output of
`b` is held. In the next pass `a` returns placeholders, `b` returns what is held, and only `c` does any work.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from paring.errors import NOT_FORWARD_ERRORS, warn
from paring.graph.calls import call, flat_output, same_output
from paring.graph.inputs import Inputs
from paring.graph.patching import Forward, Patch, with_forwards
from paring.graph.placeholders import Absent, Keys, filled, outline, placeholders_in, sources_of
from paring.graph.spool import Spool
from paring.graph.trees import Call, cloned, map_tensors, tensor_list, tensors_in

_MANY_LAYERS = 20  # with this many layers, a pass for each one takes long enough to be worth a warning
_NOT_KEPT = "a value that is needed was not kept"
_Run = Callable[[], Any]
"""Runs a module's own forward, on the arguments that it was called with."""
_Handler = Callable[[nn.Module, _Run, Call], Any]
"""Is called in place of a module's forward, with the module, its `_Run` and its arguments. It returns the output."""
_Outlines = dict[int, Any]
"""The output of each call as placeholders, by the call's number."""
_HANDLER: ContextVar[_Handler | None] = ContextVar("handler", default=None)
"""The handler of the pass that this thread is in."""


def _warn_of_slowness(layer_count: int, cause: str) -> None:
    if layer_count >= _MANY_LAYERS:
        warn(f"calibration runs the model from its start for each layer, which is exact but slow ({cause[:200]})")


class Stop(BaseException):
    """Ends a forward pass that has given what was wanted."""


@dataclass
class _State:
    """How far one batch has come. The calls before `cut` have finished, and `held` has their values that are needed.

    In `held`, the key of a call's output is the call's number, and its value is a dict of tensors by their paths. The
    key of one of a call's arguments is the pair of the call's number and the argument's path. A path says where a
    tensor lies within nested tuples, lists and dicts.
    """

    cut: int = 0
    held: dict[object, Any] = field(default_factory=dict)

    def recall(self, index: int, arguments: Call, output_outline: Any) -> Any:
        """Return the output of the finished call `index`, with placeholders for the tensors that are not held.

        It also changes the call's `arguments`: a placeholder among them gets its value, if that value is held.
        """
        for path, x in tensors_in(arguments).items():
            if (index, path) in self.held and isinstance(x, Absent):
                x.value = self.held[index, path].clone()
        held_by_path = cloned(self.held.get(index, {}))
        # `get(path, placeholder)` gives the held tensor, or else leaves the placeholder.
        return map_tensors(held_by_path.get, outline(output_outline))


class Walker:
    """Gives the inputs of each of `layers` in turn. They reflect any change that was made to the earlier layers.

    So a caller can fetch a layer's inputs, change the layer, and go on to the next. The caller sets the model's mode
    and switches gradients off.

    The walk is first tried on two samples. If it does not give the model's own output, as when one module leaves a
    value for another in an attribute, every layer gets a whole pass from the start instead. A batch that takes another
    path through the model gets such passes too.

    Without `memory_mb`, held values beyond 256 MB wait on disk in `scratch`. With `memory_mb`, none go to disk. If they
    would take more memory than that, the walk stays at an earlier layer and recomputes from there.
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
        self.memory_mb = math.inf  # there is no limit during the trial in `_plan`
        self.called: list[nn.Module] = []
        """The module of each call."""
        self.ends: dict[int, int] = {}
        """For each call, the number of the first call that begins after it has returned."""
        self.needed: dict[int, Keys] = {}
        """For each cut at which the walk can stop, the keys that `_State.held` must have there."""
        self.first_call: dict[nn.Module, int] = {}
        """The number of each module's first call."""
        self.last_call: dict[nn.Module, int] = {}
        """The number of each module's last call."""
        with self._intercepted():
            self._plan(batches, layers)
        self.memory_mb = memory_mb
        self._rewind(batches)

    def _rewind(self, batches: Sequence[Inputs]) -> None:
        """Start the walk anew, on these batches."""
        self.batches = batches
        self.cut = 0
        self.states: Sequence[_State | None] = [_State()] * len(batches)
        """The state of each batch, or None for a batch that could not be replayed."""
        self.outlines: dict[int, _Outlines] = defaultdict(dict)  # by the batch's number

    def _intercepted(self) -> Patch:
        """Within this context, the calls of every inner module go to the thread's handler, whenever one is set."""

        def intercept(module: nn.Module) -> Forward:
            forward = module.forward

            @wraps(forward)
            def handled(*args: Any, **kwargs: Any) -> Any:
                handle = _HANDLER.get()
                if handle is None:
                    return forward(*args, **kwargs)
                return handle(module, lambda: forward(*args, **kwargs), Call(*args, **kwargs))

            return handled

        _, *inner = self.model.modules()  # the first is the model itself
        return with_forwards({module: intercept(module) for module in inner})

    def _call(self, inputs: Inputs, handle: _Handler | None) -> Any:
        """Call the model, with `handle` in place of each inner module's forward. Return None if `Stop` is raised."""
        _HANDLER.set(handle)
        try:
            return call(self.model, inputs)
        except Stop:
            return None
        finally:
            _HANDLER.set(None)

    def _follow(self, inputs: Inputs, visit: Callable[[int, _Run, Call], Any]) -> Any:
        """Call the model, with `visit(the call's number, run, arguments)` in place of each inner module's forward.

        `visit` decides whether the module runs. Raise if the calls differ from those that were recorded.
        """
        next_index = 0

        def handle(module: nn.Module, run: _Run, arguments: Call) -> Any:
            nonlocal next_index
            index = next_index
            if index >= len(self.called) or self.called[index] is not module:
                raise RuntimeError("the model takes another path")
            next_index += 1
            output = visit(index, run, arguments)
            next_index = self.ends[index]  # past the inner calls, which `visit` may have skipped
            return output

        return self._call(inputs, handle)

    def _plan(self, batches: Sequence[Inputs], layers: Collection[nn.Module]) -> None:
        """Find the places at which the walk can be cut, and keep them if a trial gives the model's own output."""
        example = batches[0]
        last_batch: Any = batches[-1]
        # The trial takes the very first and the very last sample, or two whole batches if they are not plain tensors.
        trial_inputs = [example[:1], last_batch[-1:]] if isinstance(example, Tensor) else [example, last_batch]
        # This is the cause that the warning gives if the trial runs, but its output is wrong.
        cause = "its modules pass values to each other outside their arguments"
        try:
            expected = self._find_cuts(trial_inputs[0], layers)
            if same_output(expected, self._walked_output(trial_inputs)):
                return
        except NOT_FORWARD_ERRORS:  # errors that are never the model's fault
            raise
        except Exception as error:  # the forward is the user's code, and may not take a single sample
            cause = f"{type(error).__name__}: {error}"
        self.needed = {}  # with no cuts, every layer gets a whole pass
        _warn_of_slowness(len(layers), cause)

    def _find_cuts(self, example: Inputs, layers: Collection[nn.Module]) -> Tensor:
        """Record the model's calls on `example`, and what must be held before each layer. Return the model's output."""
        outlines = {}

        def record(module: nn.Module, run: _Run, _: Call) -> Any:
            index = len(self.called)
            self.first_call.setdefault(module, index)
            self.last_call[module] = index
            self.called.append(module)
            output = run()
            self.ends[index] = len(self.called)
            outlines[index] = outline(output)
            return output

        output = flat_output(self._call(example, record))
        for cut in sorted(self.first_call[layer] for layer in layers if layer in self.first_call):
            try:
                self.needed[cut] = self._needed_at(cut, example, outlines)
            except NOT_FORWARD_ERRORS:
                raise
            except Exception:  # the forward is the user's code, run on placeholders
                continue  # the forward looks at values around this place, so the walk stops at an earlier cut
        return output

    def _walked_output(self, batches: Sequence[Inputs]) -> Tensor:
        """Walk the batches through every cut, and return the model's output for the first one."""
        self._rewind(batches)
        for cut in self.needed:
            for _ in self._walk(self.called[cut], first_index=cut, cut=cut, strict=True):
                pass  # the walk moves on only as the generator is consumed
        return flat_output(self._finish(0, self.states[0] or _State()))  # as one vector

    def _needed_at(self, cut: int, example: Inputs, outlines: _Outlines) -> Keys:
        """Return the keys of the values from before `cut` that reach a later call or the model's output.

        The forward runs on placeholders, whose `sources` show which earlier values they stem from. Only the modules
        that enclose the call `cut` run.
        """
        needed: set[object] = set()

        def visit(index: int, run: _Run, arguments: Call) -> Any:
            if index < cut < self.ends[index]:  # this call encloses the cut
                return run()
            if index >= cut:  # a later call, so whatever it reads is needed
                needed.update(sources_of(arguments))
                return outline(outlines[index])
            # This call ends before the cut. An argument with several sources, such as a residual sum, becomes a source
            # of its own. If it is needed later, that one tensor is then held, rather than all that it was made from.
            for path, x in tensors_in(arguments).items():
                if isinstance(x, Absent) and len(x.sources) > 1:
                    x.sources = frozenset([(index, path)])
            return outline(outlines[index], frozenset([index]))

        return sources_of(self._follow(example, visit)) | needed

    def _replay(self, batch_index: int, state: _State, cut: int, layer: nn.Module) -> tuple[list[Call], _State]:
        """Run a batch from `state` up to the last call of `layer`.

        Return the arguments of each of the layer's calls, and the batch's state at `cut`.
        """
        calls = []
        outlines = self.outlines[batch_index]
        needed = self.needed.get(cut, ())
        next_state = _State(cut, {key: value for key, value in state.held.items() if key in needed})

        def visit(index: int, run: _Run, arguments: Call) -> Any:
            if self.ends[index] <= state.cut:  # this call has finished, so it is skipped
                return state.recall(index, arguments, outlines[index])
            if self.called[index] is layer:
                # `filled` puts in the values that placeholders have been given. Only if the pass goes on, and so may
                # change the arguments in place, do they need a copy.
                if index == self.last_call[layer]:
                    calls.append(filled(arguments))
                    raise Stop
                calls.append(cloned(filled(arguments)))
            output = run()
            if index not in outlines:
                outlines[index] = outline(output)
            for path, x in tensors_in(arguments).items():
                if (index, path) in needed:
                    next_state.held[index, path] = filled(x).clone()
            if index in needed:
                # A part of the output that is still a placeholder is read by nothing, like a backbone's unused level.
                present = {path: x for path, x in tensors_in(filled(output)).items() if not isinstance(x, Absent)}
                next_state.held[index] = cloned(present)
            return output

        self._follow(self.batches[batch_index], visit)
        if not calls or placeholders_in([calls, next_state.held]):
            raise RuntimeError(_NOT_KEPT)
        return calls, next_state

    def _finish(self, batch_index: int, state: _State) -> Any:
        """Run a batch from `state` to the end, and return the model's output."""

        def visit(index: int, run: _Run, arguments: Call) -> Any:
            if self.ends[index] <= state.cut:  # this call has finished, so it is skipped
                return state.recall(index, arguments, self.outlines[batch_index][index])
            return run()

        output = filled(self._follow(self.batches[batch_index], visit))
        if placeholders_in(output):
            raise RuntimeError(_NOT_KEPT)
        return output

    def _output(self, batch_index: int) -> Any:
        """Return the model's output for a batch: from its cut on if it can be replayed, and else from the start."""
        state = self.states[batch_index]
        if state and state.cut:  # the batch can be replayed, and has moved on from the start
            # A changed layer may send the model down another path, which makes the replay fail. If the fault lies in
            # the model itself, the whole pass below raises it again.
            with suppress(Exception):
                return self._finish(batch_index, state)
        return self._call(self.batches[batch_index], handle=None)

    def _from_start(self, batch_index: int, layer: nn.Module) -> list[Call]:
        """Return the layer's calls in a whole pass of the model over one batch."""
        calls: list[Call] = []
        with layer.register_forward_pre_hook(
            lambda _, args, kwargs: calls.append(cloned(Call(*args, **kwargs))), with_kwargs=True
        ):
            call(self.model, self.batches[batch_index])
        return calls

    def _fits_in_memory(self, state: _State | None) -> bool:
        """Return whether a state of this size for every batch would fit into `memory_mb`."""
        return sum(x.nbytes for x in tensor_list(state)) * len(self.batches) <= self.memory_mb * 2**20

    def _walk(self, layer: nn.Module, first_index: int | None, cut: int, *, strict: bool = False) -> Iterator[Call]:
        """Yield the arguments of the layer's calls in every batch, and move each batch on to `cut`.

        `first_index` is the number of the layer's first call, or None if the layer did not run in the trial in `_plan`.
        A batch that cannot be replayed gets a whole pass from the start. With `strict`, which that trial uses, the
        error of a failed replay is raised instead.

        If `cut` is the present cut, `self.cut`, the walk stays where it is and no new states are stored.
        """
        # The batches' states at `cut`. Unless `memory_mb` is given, they go in a `Spool`, which overflows to disk.
        states: Any = Spool((), self.scratch) if self.memory_mb == math.inf else []
        for batch_index, state in enumerate(self.states):
            calls = None
            # A batch can be replayed if it has a state, the walk has cuts, and the layer's call still lies ahead.
            if state and self.needed and first_index is not None and first_index >= state.cut:
                try:
                    # The trial replays twice. If a pass changes the held values, only the second one goes wrong.
                    if strict:
                        self._replay(batch_index, state, cut, layer)
                    calls, state = self._replay(batch_index, state, cut, layer)
                except Exception as error:  # if the model itself is at fault, the pass from the start raises again
                    if strict or isinstance(error, NOT_FORWARD_ERRORS):
                        raise
                    _warn_of_slowness(len(self.needed), f"{type(error).__name__}: {error}")
                    state = None
            # The first batch's state serves to estimate the memory that all the states would take.
            if batch_index == 0 and cut != self.cut and not self._fits_in_memory(state):
                # Too much would have to be held at this cut, so give it up and stay at the present one.
                del self.needed[cut]
                cut = self.cut
            if cut != self.cut:
                states.append(state)
            yield from self._from_start(batch_index, layer) if calls is None else calls
        if cut != self.cut:
            self.states = states
            self.cut = cut

    def calls(self, layer: nn.Module) -> Iterator[Call]:
        """Yield the arguments of each call of `layer`, in every batch. An earlier layer starts the walk anew."""
        first_index = self.first_call.get(layer)  # None if the layer did not run in the trial
        if first_index is not None and first_index < self.cut:
            self._rewind(self.batches)
        cut = first_index if first_index is not None and first_index in self.needed else self.cut
        with self._intercepted():
            yield from self._walk(layer, first_index, cut)

    def advance(self, layer: nn.Module | None) -> None:
        """Move to the first call of `layer`, or as near before it as the walk can. None stands for the start."""
        first_index = self.first_call.get(layer, 0) if layer else 0
        if first_index < self.cut:
            self._rewind(self.batches)
        cut = max((candidate for candidate in self.needed if candidate <= first_index), default=0)
        if cut > self.cut:
            for _ in self.calls(self.called[cut]):
                if cut not in self.needed:  # `_walk` has given the cut up, since its values do not fit in memory
                    break

    @contextmanager
    def resumed(self) -> Iterator[Callable[[int], Any]]:
        """Give a function that takes a batch's number, runs that batch on from the cut, and returns the model's output.

        Several threads may call the function at the same time. If a hook ends the pass by raising `Stop`, the function
        returns None.
        """
        with self._intercepted():
            yield self._output
