"""Taking a model's inputs from the batches of an ordinary loader, which may hold labels too."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from paring.errors import ParingError
from paring.graph.calls import call, evaluating
from paring.graph.inputs import Inputs, by_name
from paring.graph.spool import Spool
from paring.trees import LABEL_KEYS, Call

Reading = Callable[[Any], Inputs]


def _unlabelled(batch: Any) -> Any:
    """Return a dict without its label keys, or a sequence without its last item."""
    if isinstance(batch, Mapping):
        return {key: value for key, value in batch.items() if key not in LABEL_KEYS}
    return batch[0] if len(batch) == 2 else tuple(batch[:-1])


def _only_value(batch: Any) -> Any:
    (value,) = _unlabelled(batch).values()
    return value


def _runs(model: nn.Module, reading: Reading, batch: Any) -> bool:
    try:
        with evaluating(model):
            call(model, reading(batch))
    except Exception:  # the forward is the user's code
        return False
    return True


def _needs_no_reading(model: nn.Module, batch: Any) -> bool:
    if isinstance(batch, Mapping):
        return batch.keys().isdisjoint(LABEL_KEYS)
    if isinstance(batch, Tensor | Call) or not isinstance(batch, list | tuple):
        return True
    try:
        return isinstance(batch, tuple) and by_name(model, batch) is not None
    except ParingError:
        return False


def _reading_of(model: nn.Module, batch: Any) -> Reading | None:
    """Find by trial how a batch meets the model. Return None if it is the input as it stands, or if nothing fits."""
    if _needs_no_reading(model, batch) or _runs(model, lambda whole: whole, batch):
        return None
    readings: list[Reading] = [_unlabelled, _only_value if isinstance(batch, Mapping) else tuple]
    fitting = [reading for reading in readings if _runs(model, reading, batch)]
    if len(fitting) > 1 and not isinstance(batch, Mapping):
        raise ParingError(
            "the last item of a batch may be an input or the labels, since the model runs either way. Give the inputs "
            "alone, as in (tuple(batch) for batch in loader) or (tuple(batch[:-1]) for batch in loader)"
        )
    return fitting[0] if fitting else None


def model_inputs(model: nn.Module, batches: Iterable[Any]) -> Iterable[Inputs]:
    """Return each batch's inputs, for one pass. A sequence that holds inputs already is returned as it is."""
    rest = iter(batches)
    if (first := next(rest, None)) is None:
        return ()
    if (reading := _reading_of(model, first)) is not None:
        return map(reading, chain([first], rest))
    return batches if isinstance(batches, Sequence) else chain([first], rest)


def stored_inputs(model: nn.Module, batches: Iterable[Any]) -> Sequence[Inputs]:
    """Return each batch's inputs, for many passes."""
    inputs = model_inputs(model, batches)
    return inputs if isinstance(inputs, Sequence) else Spool(inputs)
