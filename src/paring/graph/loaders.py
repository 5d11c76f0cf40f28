"""Finding out by trial which parts of a loader's batch are the model's inputs, and which are labels.

A reading is one way to divide a batch. The batch `[ids, mask, y]`, for example, may be read as three inputs, or as the
inputs `(ids, mask)` with the labels `y`. The model is called with each reading, and the one that runs is taken.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import nn

from paring.errors import ParingError, first_line, name_some
from paring.graph.calls import call, evaluating
from paring.graph.inputs import Batch, Inputs, by_name, signature_of, takes_one_argument
from paring.graph.spool import Spool
from paring.graph.trees import LABEL_KEYS, tensor_list, tensors_in

Reading = Callable[[Any], Batch]
"""Divides a batch into the model's inputs and the labels, which are None if it has none."""
Candidates = Sequence[Sequence[Reading]]
"""The readings to try, in groups. The likeliest group comes first, and the readings in a group are equally likely."""
_ADVICE = "Say which parts are the model's inputs, as in inputs=lambda batch: batch[0], labels=lambda batch: batch[1]"


def read_leading(count: int, batch: Sequence[Any]) -> Batch:
    """Take the first `count` items of the batch as the inputs, and the next item as the labels.

    If the only input is a list, its items are the model's positional arguments.
    """
    labels = batch[count] if len(batch) > count else None
    if count > 1:
        return tuple(batch[:count]), labels
    return (tuple(batch[0]) if isinstance(batch[0], list) else batch[0]), labels


def label_key_in(batch: Mapping[str, Any]) -> str | None:
    """Return the key under which a batch holds its labels, if it has any."""
    return next((key for key in LABEL_KEYS if key in batch), None)


def _readings_of_sequence(model: nn.Module, batch: Sequence[Any]) -> Candidates:
    """Return the readings of a list or a tuple. Each takes the first few items as the inputs."""
    names = list(signature_of(model).parameters)
    # These are the numbers of items that may be inputs, from the most down. The items go to the forward's parameters in
    # order, and none may go to a parameter with a name such as `labels`, unless that is the first parameter.
    counts = [count for count in range(len(batch), 0, -1) if not set(names[1:count]) & set(LABEL_KEYS)]
    # A reading is complete if it uses every item: the inputs are followed by nothing, or by the labels alone.
    complete = [partial(read_leading, count) for count in counts if count >= len(batch) - 1]
    incomplete = [partial(read_leading, count) for count in counts if count < len(batch) - 1]
    # The last reading passes the whole list as a single argument, with no labels. A forward may take the feature maps
    # of a pyramid in that way.
    return [complete, incomplete, [lambda batch: ((list(batch),), None)]]


def _readings_of_mapping(model: nn.Module, batch: Mapping[str, Any]) -> Candidates:
    """Return the readings of a dict. Entries that hold no tensor are left out.

    A reading gives the model either a dict of several entries, or the value of a single entry.
    """
    label_key = label_key_in(batch)
    keys = [key for key, value in batch.items() if key != label_key and tensors_in(value)]

    def as_dict(keys: list[str]) -> Reading:
        return lambda batch: ({key: batch[key] for key in keys}, batch.get(label_key))

    def as_value(key: str) -> Reading:
        return lambda batch: (batch[key], batch.get(label_key))

    parameters = signature_of(model).parameters
    parameter_keys = [key for key in keys if key in parameters]
    # The likeliest inputs are the entries that are named like parameters of the forward.
    likeliest = [as_value(key) for key in parameter_keys]
    if parameter_keys and not takes_one_argument(model):
        likeliest = [as_dict(parameter_keys)]
    return [likeliest, [as_dict(keys)], [as_value(key) for key in keys]]


def reading_of(model: nn.Module, batch: Any, advice: str = _ADVICE) -> Reading:
    """Return the reading with which the model runs on this batch, from the first group that has such a reading.

    Raise if no reading works, or if several of that group do. The error ends with `advice`.
    """
    match batch:
        case Mapping():
            groups = _readings_of_mapping(model, batch)
        case list() | tuple():
            groups = _readings_of_sequence(model, batch)
        case _:
            groups = [[lambda batch: (batch, None)]]
    errors = []
    for group in groups:
        fitting = []
        for reading in group:
            try:
                with evaluating(model):
                    call(model, reading(batch)[0])
                fitting.append(reading)
            except Exception as error:  # the forward is the user's code
                errors.append(f"{type(error).__name__}: {first_line(error)[:200]}")
        if len(fitting) > 1:
            raise ParingError(
                f"the model runs on more than one part of a batch, so it is unclear which are labels. {advice}"
            )
        if fitting:
            return fitting[0]
    shapes = name_some([tuple(tensor.shape) for tensor in tensor_list(batch)]) or "none"
    causes = "; ".join(dict.fromkeys(errors))  # each once, in order
    raise ParingError(f"{type(model).__name__} does not run on a batch whose tensors are {shapes}: {causes}. {advice}")


def _holds_only_inputs(model: nn.Module, batch: Any) -> bool:
    """Return whether the batch holds only the model's inputs, and needs no reading. A list always needs one."""
    match batch:
        case Mapping():
            return label_key_in(batch) is None
        case list():
            return False
        case tuple():
            try:
                by_name(model, batch)  # raises if the items do not fit the forward's parameters
            except ParingError:
                return False
    return True


def model_inputs(model: nn.Module, batches: Iterable[Any]) -> Iterable[Inputs]:
    """Return each batch's inputs, to be iterated once. A sequence that holds only inputs is returned as it is."""
    rest = iter(batches)
    first = next(rest, None)
    if first is None:
        return ()
    if _holds_only_inputs(model, first):
        return batches if isinstance(batches, Sequence) else chain([first], rest)
    advice = (
        "Give the inputs alone, as in (tuple(batch) for batch in loader) or (tuple(batch[:-1]) for batch in loader)"
    )
    reading = reading_of(model, first, advice)
    return (reading(batch)[0] for batch in chain([first], rest))


def stored_inputs(model: nn.Module, batches: Iterable[Any]) -> Sequence[Inputs]:
    """Return each batch's inputs, as a sequence that can be iterated many times."""
    inputs = model_inputs(model, batches)
    return inputs if isinstance(inputs, Sequence) else Spool(inputs)  # a list that overflows to disk
