"""Running a model on sample inputs without changing it.

`Inputs` are a tensor, a tuple, a dict or a `Call`, which holds `args` and `kwargs`. A `Patch` is a context manager that
undoes its change when it ends.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from paring.errors import ParingError
from paring.graph.inputs import Inputs, as_call, in_order
from paring.graph.patching import Patch, temporarily
from paring.graph.resolution import resize_of
from paring.graph.trees import Call, finite_or_zero, map_tensors, tensor_list

Module = TypeVar("Module", bound=nn.Module)
HALF = (torch.float16, torch.bfloat16)
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}  # for `same_output`, as shares of the largest value


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the first parameter or, in a model that has none, of the first buffer, or the CPU."""
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


def _is_channels_last(model: nn.Module) -> bool:
    return any(parameter.dim() == 4 and not parameter.is_contiguous() for parameter in model.parameters())


def placed(model: nn.Module, inputs: Inputs) -> Call:
    """Return `inputs` as the forward's arguments, on the model's device.

    A tensor of four dimensions stays channels-last only if the model is, since the forward may `view` it. Half
    precision becomes float32 for a float32 model. The tensors are copies, since a forward may write to its input
    (`x /= 255`).
    """
    device = device_of(model)
    model_dtype = next(model.parameters(), torch.empty(0)).dtype

    def place(_: object, x: Tensor) -> Tensor:
        dtype = model_dtype if x.dtype in HALF and model_dtype == torch.float32 else x.dtype
        layout = torch.contiguous_format if x.dim() == 4 and not _is_channels_last(model) else torch.preserve_format
        return x.to(device, dtype, copy=True, memory_format=layout)

    return map_tensors(place, as_call(model, inputs))  # type: ignore[no-any-return]


def arguments(model: nn.Module, inputs: Inputs) -> tuple[Any, ...]:
    """Return one value for each of the forward's parameters, as the model's traced graph takes them.

    If the model has a pre-hook that scales its images down, that is done here, since the graph does not run the hook.
    """
    moved = placed(model, inputs)
    if resize := resize_of(model):
        moved.args = resize(model, moved.args)
    return in_order(model, moved)


def call(model: nn.Module, inputs: Inputs) -> Any:
    """Call the model on a copy of `inputs` that is on its device."""
    moved = placed(model, inputs)
    return model(*moved.args, **moved.kwargs)


def copy_of(model: Module) -> Module:
    """Return a deep copy. `deepcopy` alone refuses a computed tensor in a module, such as `weight_norm`'s weight."""
    attribute_tensors = (tensor for module in model.modules() for tensor in tensor_list(vars(module)))
    # The second argument is `deepcopy`'s memo: it takes these tensors as already copied.
    return deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in attribute_tensors if not tensor.is_leaf})


def widened(model: Module) -> Module:
    """Return the model, converted in place to float32 if it was in half precision."""
    return model.float() if any(parameter.dtype in HALF for parameter in model.parameters()) else model


def in_mode(model: nn.Module, *, training: bool) -> Patch:
    """Put every module in training or in evaluation mode, and restore each one's earlier mode afterwards."""
    return temporarily(model.modules(), "training", training)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put every module in evaluation mode and switch gradients off, until the context ends."""
    with in_mode(model, training=False), torch.no_grad():
        yield


def without_tf32() -> Patch:
    """Make CUDA compute in full float32 within this context.

    By default its convs use TF32, with 10 bits of mantissa. That alone can change a model's output by a few percent
    after an edit that is correct.
    """
    backends: Any = torch.backends
    return temporarily([backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul], "fp32_precision", "ieee")


@contextmanager
def training_without_statistics(model: nn.Module) -> Iterator[None]:
    """Put the model in training mode, but not its norms, since an example may be too small for their statistics."""
    norms = [module for module in model.modules() if isinstance(module, _NormBase)]
    with in_mode(model, training=True), temporarily(norms, "training", False):
        yield


def flat_output(output: Any) -> Tensor:
    """Return all the tensors in a model's output as one vector: of float32, unless the model gives half precision."""
    leaves = tensor_list(output)
    if not leaves:
        raise ParingError(f"the model gives a {type(output).__name__}, which holds no tensor")
    dtype = next((leaf.dtype for leaf in leaves if leaf.dtype in HALF), torch.float32)
    return torch.cat([leaf.flatten().to(dtype) for leaf in leaves])


def probe(model: nn.Module, inputs: Inputs) -> Tensor:
    """Return the model's output in evaluation and without TF32, as one vector."""
    with evaluating(model), without_tf32():
        return flat_output(call(model, inputs))


def same_output(first: Tensor, second: Tensor) -> bool:
    """Return whether two outputs agree, up to the rounding of sums that are taken in another order.

    The tolerance is a share of the largest finite value in `first`. Infinite values, such as masked logits, must
    be equal.
    """
    if first.shape != second.shape:
        return False
    if not first.numel():
        return True
    tolerance = _TOLERANCES.get(first.dtype, 1e-4 if first.is_cpu else 1e-3)
    largest = float(finite_or_zero(first).abs().max())
    return torch.allclose(first.float(), second.float(), rtol=0, atol=tolerance * largest)
