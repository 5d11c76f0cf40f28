"""A language model taken apart into its blocks, which then run one at a time, each as a float32 copy.

Nothing here is specific to a family of models. The blocks are the `ModuleList` with the most parameters, and the
model's own forward computes everything around them. A window is one stretch of text, as its token ids.
"""

import copy
import fnmatch
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from paring.errors import ParingError, name_some
from paring.graph.calls import copy_of, device_of, same_output
from paring.graph.experts import separate_experts
from paring.graph.spool import Spool
from paring.graph.trees import Call, first_tensor, on_device
from paring.graph.weights import as_linear_layers, transposed_if_needed

_TRIAL_TOKENS = 4  # the length of the windows on which a model is tried when it is taken apart
States = Spool[Tensor]
"""The hidden states at one place between the blocks, as [1, tokens, channels] for each window.

A `Spool` moves its tensors to a file when they grow large. States that are computed from other states use the same
folder for that file.
"""


class Reached(BaseException):
    """Raised by a hook to end a forward pass, once the wanted value has been recorded."""


def find_blocks(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """Return the name of the `ModuleList` that has the most parameters, and that list."""
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise ParingError(f"{type(model).__name__} has no list of blocks")
    return max(lists, key=lambda entry: sum(parameter.numel() for parameter in entry[1].parameters()))


def is_exempt(layer: nn.Module) -> bool:
    """Return whether no method may compress this layer of a language model."""
    return getattr(layer, "is_exempt", False)


def exempt_outer_layers(model: Any, also: Collection[str]) -> nn.Module:
    """Exempt the layers outside the blocks from compression, unless a glob in `also` matches them. Return the model.

    An exempt layer gets `is_exempt = True`. If the head shares its weight with the embedding and either of them
    is to be compressed, the head gets a copy of the weight, and the attribute `untied`.
    """
    inside = set(linear_layers(find_blocks(model)[1]).values())  # the linear layers within the blocks
    outside: dict[str, Any] = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Embedding) and layer not in inside
    }
    spared = set(outside)
    for glob in also:
        named = [name for name in outside if fnmatch.fnmatchcase(name, glob)]
        if not named:
            raise ParingError(
                f"blocks.also: {glob!r} matches no layer outside the blocks, which are {name_some(outside)}"
            )
        spared.difference_update(named)
    for name in spared:
        outside[name].is_exempt = True
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    both_are_exempt = is_exempt(embedding) and is_exempt(head)
    if head.weight is embedding.weight and not both_are_exempt:
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
        head.untied = True
    return model  # type: ignore[no-any-return]


def linear_layers(module: nn.Module, prefix: str = "") -> dict[str, nn.Linear]:
    """Return the linear layers within `module` by their names, which start with `prefix`."""
    return {name: layer for name, layer in module.named_modules(prefix=prefix) if isinstance(layer, nn.Linear)}


def weight_of(module: nn.Module, name: str = "") -> Tensor:
    """Return a view of the named layer's weight as [outputs, inputs]. Without a name, `module` is the layer."""
    layer = module.get_submodule(name)
    return transposed_if_needed(layer, layer.get_parameter("weight"))


def macs_of(module: nn.Module) -> int:
    """Return the linear layers' multiply-adds for one token. Every expert counts."""
    return sum(layer.weight.numel() for layer in linear_layers(module).values())


class Block(nn.Module):
    """A float32 copy of one block, which is called with the mask and the positions that the model would pass."""

    def __init__(self, inner: nn.Module, arguments: Call, device: torch.device) -> None:
        super().__init__()
        self.inner = copy_of(inner).to(device, torch.float32).requires_grad_(False)
        self.device = device
        self.arguments = on_device(arguments, device)

    def forward(self, states: Tensor) -> Tensor:
        return first_tensor(self.inner(states.to(self.device), *self.arguments.args, **self.arguments.kwargs))

    def outputs(self, states: States) -> States:
        """Return the block's output for each window's states."""
        return Spool((self(window).cpu() for window in states), states.folder)


class Stack:
    """A language model taken apart into its blocks and the rest.

    It changes `model`: `Conv1D` layers and stacked experts become linear layers, and everything outside the blocks
    becomes float32. The blocks keep their precision.

    `outside` holds the tensors outside the blocks in their original precision. A shared tensor is there only once,
    under its first name. `bytes` is the size of all tensors, and `dense_bytes` is that size before any head was untied.
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model = cast(Any, model.eval())
        self.device = device
        self.path, self.blocks = find_blocks(model)  # `path` is the list's name, such as "model.layers"
        self.numbers = range(len(self.blocks))  # the blocks' indices
        self.arguments: dict[int, Call] = {}
        """The arguments that each block gets besides its hidden states, such as the mask. See `first_states`."""
        # Two windows of [1, tokens], with the ids 1 to 8. The first is run here, to see if a block returns a tuple.
        trial_windows = torch.arange(2 * _TRIAL_TOKENS).reshape(2, 1, -1) + 1
        outputs: list[Any] = []
        with self.blocks[0].register_forward_hook(lambda _, args, output: outputs.append(output)):
            model(trial_windows[0])
        self.blocks_give_tuples = not all(map(torch.is_tensor, outputs))
        as_linear_layers(model)
        separate_experts(model)
        self.layers = linear_layers(self.blocks, self.path)
        """The blocks' linear layers, under their names in the model."""
        with self._with_blocks([]):
            # The order is reversed so that, of a shared tensor's names, the first is written last and stays.
            first_names = {id(tensor): name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
            self.outside = {name: tensor for name, tensor in model.state_dict().items() if name in first_names.values()}
            nn.Module.float(model)  # transformers refuses `model.float()` for a model that was packed
        self.dtype = next(self.blocks.parameters()).dtype
        names = {layer: name for name, layer in model.named_modules()}
        embedding = self.model.get_input_embeddings()
        self.head = self.model.get_output_embeddings()
        self.head_name = names[self.head]
        self.ends = names[embedding], self.head_name
        """The names of the embedding and of the head."""
        self.is_tied = embedding.weight is self.head.weight
        self.head_owner = names[embedding if self.is_tied else self.head]
        """The layer under whose name the head's weight is compressed."""
        tensors = (*self.outside.values(), *self.blocks.state_dict().values())
        self.bytes = self.dense_bytes = sum(tensor.nbytes for tensor in tensors)
        if hasattr(self.head, "untied"):  # set by `exempt_outer_layers`
            self.dense_bytes -= self.outside[f"{self.head_name}.weight"].nbytes
        self._require_faithful(*trial_windows)

    def __len__(self) -> int:
        return len(self.blocks)

    def prefix(self, index: int) -> str:
        """Return the prefix of the names of all the modules in block `index`."""
        return f"{self.path}.{index}."

    def in_blocks(self, name: str) -> bool:
        """Return whether the layer of this name lies in one of the blocks."""
        return name.startswith(f"{self.path}.")

    @contextmanager
    def _with_blocks(self, others: Sequence[nn.Module]) -> Iterator[None]:
        """Put `others` in the blocks' place for a while.

        With an empty list the model has no blocks, so whatever is done to it meanwhile affects only the rest.
        """
        original = self.blocks._modules
        self.blocks._modules = dict(zip(original, others, strict=False))
        try:
            yield
        finally:
            self.blocks._modules = original

    def _forward(self, tokens: Tensor, in_place_of_block: Callable[[int, Tensor, Call], Tensor]) -> Tensor:
        """Return the model's logits, with `in_place_of_block(index, states, arguments)` called for each block."""

        def stand_in(index: int, states: Tensor, *args: Any, **kwargs: Any) -> Any:
            result = in_place_of_block(index, states, Call(*args, **kwargs))
            return (result, None) if self.blocks_give_tuples else result

        # The stand-ins are shallow copies of the blocks, since the model may read a block's attributes.
        copies = [copy.copy(block) for block in self.blocks]
        for index, block in enumerate(copies):
            block.forward = partial(stand_in, index)
        with self._with_blocks(copies):
            return self.model(tokens.to(device_of(self.model))).logits  # type: ignore[no-any-return]

    def _require_faithful(self, first: Tensor, second: Tensor) -> None:
        """Refuse a model whose blocks cannot run one at a time.

        The blocks' other arguments are recorded on the window `first`, and the blocks then run with those arguments on
        the window `second`. That must give the same logits as the model's own forward does on `second`.
        """
        blocks = list(self.blocks)

        def run_twice(index: int, states: Tensor, arguments: Call) -> Tensor:
            """Run the block twice: on the replayed states with the recorded arguments, and as the model calls it."""
            with_recorded = Block(blocks[index], self.arguments[index], states.device)
            replayed_states.append(with_recorded(replayed_states[-1]))
            with_own = Block(blocks[index], arguments, states.device)
            return with_own(states)  # type: ignore[no-any-return]

        cause = f"the blocks of {type(self.model).__name__} pass on more than their hidden states"
        # Any of these errors means that the blocks cannot run apart, and leads to the refusal below.
        with suppress(TypeError, ValueError, IndexError, KeyError, AttributeError):
            replayed_states = self.first_states(second)
            self.first_states(first)  # called last, so that the recorded arguments are those of `first`
            expected = self._forward(second, run_twice)
            if not expected.isfinite().all():
                cause = "the model gives NaN or infinite outputs"
            elif same_output(expected, self.logits(replayed_states[-1])):
                return
        raise ParingError(cause)

    def first_states(self, windows: Tensor, scratch: Path | None = None) -> States:
        """Return the first block's input for each of the `windows`, which are [windows, tokens].

        This also records every block's other arguments. From then on, the blocks take windows of this length.
        """
        inputs: States = Spool((), scratch)

        def record(index: int, states: Tensor, arguments: Call) -> Tensor:
            self.arguments[index] = arguments
            if index == 0:
                inputs.append(states.cpu())
            if index == len(self) - 1:
                raise Reached
            return states  # no block is computed, since only the arguments are wanted

        for window in windows:
            with suppress(Reached):
                self._forward(window[None], record)
        return inputs

    def block(self, index: int) -> Block:
        """Return a float32 copy of a block, for windows as long as those that `first_states` last got."""
        return Block(self.blocks[index], self.arguments[index], self.device)

    def through(self, states: States, blocks: Iterable[int]) -> States:
        """Pass each window's states through the blocks that have these numbers, one block at a time."""
        for index in blocks:
            states = self.block(index).outputs(states)
        return states

    def config_without(self, removed: Collection[int]) -> Any:
        """Return the model's configuration without these blocks."""
        config = copy.deepcopy(self.model.config)
        if not removed:
            return config
        for key, value in list(vars(config).items()):
            # A setting with an entry for each block, such as `layer_types`, loses the entries of the removed ones.
            if isinstance(value, list) and len(value) == len(self) and "layer" in key:
                setattr(config, key, [entry for index, entry in enumerate(value) if index not in removed])
        config.num_hidden_layers = len(self) - len(removed)
        return config

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits for `states`, which are the last block's output, or any slice of its positions."""
        # Every block is replaced by a function that returns `states`, so the tokens do not matter.
        any_tokens = states.new_zeros(states.shape[:2], dtype=torch.long)
        return self._forward(any_tokens, lambda index, block_input, arguments: states.to(block_input))

    @contextmanager
    def head_on_device(self) -> Iterator[None]:
        """Move everything but the blocks to the device for this context, and to the CPU afterwards."""
        with self._with_blocks([]):
            self.model.to(self.device)
        try:
            yield
        finally:
            with self._with_blocks([]):
                self.model.cpu()
