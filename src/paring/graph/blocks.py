"""A language model taken apart into its blocks, which then run one at a time, each as a float32 copy.

No family is known by name. The blocks are the largest list of modules, and the model's own forward supplies all else.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paring.errors import ParingError, name_some
from paring.graph.calls import copy_of, device_of, same_output
from paring.graph.experts import separate_experts
from paring.graph.trees import Call, first_tensor, map_tensors
from paring.graph.weights import as_linear_layers
from paring.system.allocator import return_freed_memory

_TRIAL_TOKENS = 4


class Reached(BaseException):
    """Ends a forward pass, with the value that was wanted."""


def find_blocks(model: nn.Module) -> tuple[str, nn.ModuleList]:
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise ParingError(f"{type(model).__name__} has no list of blocks")
    return max(lists, key=lambda entry: sum(parameter.numel() for parameter in entry[1].parameters()))


def sparing_the_outside(model: Any, also: Collection[str]) -> nn.Module:
    """Mark the layers outside the blocks that `also` does not name. A tied head that it names gets its own weight."""
    inside = set(linear_layers(find_blocks(model)[1]).values())
    outside = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Embedding) and m not in inside}
    for glob in (glob for glob in also if not any(fnmatchcase(name, glob) for name in outside)):
        raise ParingError(f"blocks.also: {glob!r} matches no layer outside the blocks, which are {name_some(outside)}")
    for layer in (layer for name, layer in outside.items() if not any(fnmatchcase(name, glob) for glob in also)):
        vars(layer)["left_alone"] = True
    first, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head.weight is first.weight and not (hasattr(first, "left_alone") and hasattr(head, "left_alone")):
        head.weight, model.config.tie_word_embeddings = nn.Parameter(head.weight.detach().clone()), False
        vars(head)["untied"] = True
    return model  # type: ignore[no-any-return]


def linear_layers(module: nn.Module, prefix: str = "") -> dict[str, nn.Linear]:
    return {name: layer for name, layer in module.named_modules(prefix=prefix) if isinstance(layer, nn.Linear)}


def macs_of(module: nn.Module) -> int:
    """Return the linear layers' MACs for one token. Every expert counts."""
    return sum(layer.weight.numel() for layer in linear_layers(module).values())


class Block(nn.Module):
    """From hidden states to hidden states, with the mask and the positions that the model would pass."""

    def __init__(self, inner: nn.Module, arguments: Call, device: torch.device) -> None:
        super().__init__()
        self.inner, self.device = copy_of(inner).to(device, torch.float32).requires_grad_(False), device
        self.arguments: Call = map_tensors(lambda _, tensor: tensor.to(device), arguments)

    def forward(self, states: Tensor) -> Tensor:
        return first_tensor(self.inner(states.to(self.device), *self.arguments.args, **self.arguments.kwargs))


class Stack:
    """Takes `model` over: its blocks keep their precision, and the rest becomes float32.

    `outside` holds the rest as it came, with a shared tensor under its first name.
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model: Any = model.eval()
        self.device, self.tuples = device, False
        self.path, self.blocks = find_blocks(model)
        self.arguments: dict[int, list[Call]] = {}
        trial = torch.arange(2 * _TRIAL_TOKENS).reshape(2, 1, -1) + 1
        hook = self.blocks[0].register_forward_hook(lambda _, __, y: vars(self).update(tuples=not torch.is_tensor(y)))
        model(trial[0])
        hook.remove()
        as_linear_layers(model)
        separate_experts(model)
        with self._without_blocks():
            firsts = {id(tensor): name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
            self.outside = {name: t for name, t in model.state_dict().items() if name in firsts.values()}
            nn.Module.float(model)  # which transformers refuses for a model that was packed
        self.dtype = next(self.blocks.parameters()).dtype
        self.bytes = sum(t.nbytes for t in (*self.outside.values(), *self.blocks.state_dict().values()))
        untied = [f"{name}.weight" for name, module in model.named_modules() if hasattr(module, "untied")]
        self.dense_bytes = self.bytes - sum(self.outside[key].nbytes for key in untied)
        self._require_faithful(*trial)

    def __len__(self) -> int:
        return len(self.blocks)

    @property
    def ends(self) -> tuple[str, str]:
        """The names of the embedding and of the head."""
        names = {layer: name for name, layer in self.model.named_modules()}
        return names[self.model.get_input_embeddings()], names[self.model.get_output_embeddings()]

    @property
    def is_tied(self) -> bool:
        return self.model.get_input_embeddings().weight is self.model.get_output_embeddings().weight

    @contextmanager
    def _without_blocks(self) -> Iterator[None]:
        held = dict(self.blocks._modules)
        self.blocks._modules.clear()
        try:
            yield
        finally:
            self.blocks._modules.update(held)

    def _forward(self, tokens: Tensor, in_place_of_block: Callable[[int, Tensor, Call], Tensor]) -> Tensor:
        def stand_in(index: int, states: Tensor, *args: Any, **kwargs: Any) -> Any:
            result = in_place_of_block(index, states, Call(*args, **kwargs))
            return (result, None) if self.tuples else result

        for index, block in enumerate(self.blocks):
            vars(block)["forward"] = partial(stand_in, index)
        try:
            return self.model(tokens.to(device_of(self.model))).logits  # type: ignore[no-any-return]
        finally:
            for block in self.blocks:
                vars(block).pop("forward", None)

    def _require_faithful(self, first: Tensor, second: Tensor) -> None:
        """The arguments that were taken from one text must give the model's own output on another."""

        def run(index: int, states: Tensor, arguments: Call) -> Tensor:
            del vars(self.blocks[index])["forward"]
            block, plain = (Block(self.blocks[index], given, states.device) for given in (arguments, taken[index]))
            walked.append(plain(walked[-1]))
            return block(states)  # type: ignore[no-any-return]

        with suppress(TypeError, ValueError, IndexError, KeyError, AttributeError):
            self.first_states(first)
            taken, walked = self.arguments[first.shape[1]], [self.first_states(second)]
            if not (expected := self._forward(second, run)).isfinite().all():
                raise ParingError("the model gives NaN or infinite outputs")
            if same_output(expected, self.logits(walked[-1])):
                return
        raise ParingError(f"the blocks of {type(self.model).__name__} pass on more than their hidden states")

    def first_states(self, tokens: Tensor) -> Tensor:
        """What the first block gets, for one window."""
        seen: list[tuple[Tensor, Call]] = []

        def record(index: int, states: Tensor, arguments: Call) -> Tensor:
            seen.append((states, arguments))
            if index == len(self) - 1 or tokens.shape[1] in self.arguments:
                raise Reached
            return states

        with suppress(Reached):
            self._forward(tokens, record)
        self.arguments.setdefault(tokens.shape[1], [arguments for _, arguments in seen])
        return seen[0][0].cpu()

    def block(self, index: int, length: int) -> Block:
        """For windows of `length` tokens, of which `first_states` has seen one."""
        return Block(self.blocks[index], self.arguments[length][index], self.device)

    def layers(self, index: int) -> dict[str, nn.Linear]:
        return linear_layers(self.blocks[index], f"{self.path}.{index}")

    def config_without(self, removed: Collection[int]) -> Any:
        """Return the model's configuration without these blocks."""
        config = copy.deepcopy(self.model.config)
        if not removed:
            return config
        for key, value in list(vars(config).items()):
            if isinstance(value, list) and len(value) == len(self) and "layer" in key:
                setattr(config, key, [entry for index, entry in enumerate(value) if index not in removed])
        config.num_hidden_layers = len(self) - len(removed)
        return config

    def release(self, index: int) -> None:
        """Free a block's weights. `first_states` and `logits` go on working."""
        self.blocks[index].to_empty(device="meta")
        return_freed_memory()

    def logits(self, states: Tensor) -> Tensor:
        """From the last block's output, or any run of its positions."""
        return self._forward(states.new_zeros(states.shape[:2], dtype=torch.long), lambda _, x, __: states.to(x))

    @contextmanager
    def head_on_device(self) -> Iterator[None]:
        with self._without_blocks():
            self.model.to(self.device)
        try:
            yield
        finally:
            with self._without_blocks():
                self.model.cpu()
