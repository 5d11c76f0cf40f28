"""Choosing the GGML type of each tensor, which is the number format in which a GGUF file stores it.

A type has one scale for each block of weights. The blocks of the K types, such as Q4_K, have 256 weights (`K_BLOCK`),
and those of the other types, such as Q4_0, have 32 (`BLOCK`).

The model's transformer layers are called blocks too. `stack` is the model, seen as a row of those, and `removed` has
the numbers of the ones that are left out. The head is the model's last layer, which gives the logits.
"""

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.formats.coded import Format
from paring.formats.ggml import BLOCK, GGML_TYPES, K_BLOCK
from paring.graph.experts import EXPERT
from paring.layers.recipe import note_fallback, note_skipped
from paring.targets.llamacpp.architectures import attention_mismatch
from paring.targets.llamacpp.gguf_file import GgufWriter, empty_bytes
from paring.targets.weights.backend import WeightsBackend

_ENTRY_BYTES = 128  # the most that a tensor's name, shape and padding take
_HEAD_BITS = {K_BLOCK: 6, BLOCK: 5}  # the fewest bits that the head gets, for each value of `head_block`
_TRIED_POSITIONS = 128  # the head is tried on this many positions at the end of a window
_MOST_ADDED_DIVERGENCE = 0.005  # what rounding the head's inputs in blocks of 256, instead of 32, may add


def _rounded_to_8_bits(x: Tensor, block: int) -> Tensor:
    """Round a layer's inputs as llama.cpp does before a product: to 8 bits, with a scale for each `block` of them."""
    groups = torch.unflatten(x, -1, (-1, block))
    scale = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((groups / scale).round() * scale).flatten(-2)


class GgufTypes(WeightsBackend):
    """The part of the backend that chooses each tensor's type, and knows the file's size."""

    head_block = K_BLOCK
    """The widest block of weights that the head's type may have."""

    def choose_head_block(self, states: Tensor) -> None:
        """Set `head_block` so that the head gets no K type, if such a type would round its inputs too coarsely.

        `states` is the last transformer block's output. llama.cpp rounds a layer's inputs in blocks as wide as those of
        its weights. A few huge activations, as GPT-2 has before its head, leave few levels for the 255 others that
        share their scale.
        """
        stack = self.stack
        if stack.head.weight.shape[1] % K_BLOCK:  # no K type fits such a width anyway
            return
        states = states[:, -_TRIED_POSITIONS:]

        def divergence(block: int) -> Tensor:
            """Return how far the output diverges from `exact`, if the head's inputs are rounded in such blocks."""
            with stack.head.register_forward_pre_hook(lambda _, args: _rounded_to_8_bits(args[0], block)):
                rounded = stack.logits(states)[0].log_softmax(1)
            return F.kl_div(rounded, exact, reduction="batchmean", log_target=True)

        with stack.head_on_device():
            exact = stack.logits(states)[0].log_softmax(1)
            added = divergence(K_BLOCK) - divergence(BLOCK)
        self.head_block = BLOCK if added > _MOST_ADDED_DIVERGENCE else K_BLOCK

    def reason_to_keep_blocks(self, removed: Collection[int]) -> str | None:
        """Return why llama.cpp would misread the model without the `removed` transformer blocks, or else None."""
        return attention_mismatch(self.stack.config_without(removed))

    def formats_for(self, name: str, inputs: int, bits: int | None, *, pruned: bool) -> Sequence[Format]:
        """Return the types that a layer can take, from the narrowest up.

        The last is the one that the layer normally gets. The others are chosen only to meet a limit on the file's size.
        `inputs` is the number of the layer's input channels, and `bits` is the width set for this layer alone, if any.
        A `pruned` layer needs a type that can hold an exact zero.

        A layer that cannot take the type that was asked for gets the narrowest one with at least as many bits. The
        head's errors reach the logits directly. So the head gets at least 6 bits, as llama-quantize gives it, or at
        least 5 if `choose_head_block` has ruled out the K types for it.
        """
        model = self.stack.model
        is_head = name == self.stack.head_owner
        asked = None  # the type that `quant.format` names, if it applies to this layer
        if bits is None:
            asked = GGML_TYPES.get(self.language.quant.format)
            bits = asked.bits if asked else self.language.quant.weight_bits
            if is_head and bits < _HEAD_BITS[self.head_block]:
                asked = None
                bits = _HEAD_BITS[self.head_block]
        largest_block = self.head_block if is_head else K_BLOCK
        usable = [
            ggml_type
            for ggml_type in GGML_TYPES.values()
            if ggml_type.block <= largest_block and inputs % ggml_type.block == 0 and (ggml_type.has_zero or not pruned)
        ]
        if not usable:
            note_skipped(model, name, "quant", "its inputs are no multiple of 32, so it stays in 16 bits")
            return []
        chosen = asked if asked in usable else next(ggml_type for ggml_type in usable if ggml_type.bits >= bits)
        cause = None  # why the layer gets another type than the user would expect, if it does
        has_ruled_out_k_types = largest_block < K_BLOCK
        if has_ruled_out_k_types and bits < 8 and asked is not chosen:
            cause = "a K type would round its inputs too coarsely"
        elif asked not in (None, chosen):  # a type was asked for, and the layer gets another
            cause = "its inputs are no multiple of 256" if inputs % asked.block else f"{asked.title} has no exact zero"
        if cause:
            note_fallback(model, name, f"it is {chosen.title}, since {cause}", method="quant")
        # The types are compared by the bytes of one row of weights.
        narrower = [ggml_type for ggml_type in usable if ggml_type.bytes_for(1, inputs) < chosen.bytes_for(1, inputs)]
        return [*narrower, chosen]

    def format_group(self, name: str) -> str:
        """Return one key for the same projection of all a transformer block's experts, which share one tensor."""
        return EXPERT.sub(r"\1.\3", name)  # "mlp.experts.7.up_proj" becomes "mlp.experts.up"

    def _unrounded_bytes(self, key: str, parameter: Tensor) -> int:
        """Return the bytes of a parameter that is not quantized.

        A layer's weight with several rows is stored in 16 bits, and any other parameter in 32.
        """
        layer, _, role = key.rpartition(".")
        # A layer here is a linear one, or one of the `ends`, which are the embedding and the head.
        is_layer = hasattr(self.stack.model.get_submodule(layer), "in_features") or layer in self.stack.ends
        is_float16 = is_layer and role == "weight" and len(parameter) > 1
        return parameter.numel() * (2 if is_float16 else 4)

    def bytes_without(self, layer_names: Collection[str], removed: Collection[int]) -> float:
        """Return the file's size without these layers' weights, and without the `removed` blocks."""
        with tempfile.TemporaryDirectory() as scratch:
            header = Path(scratch, "header.gguf")  # a file without weights, to measure the settings and the vocabulary
            GgufWriter(self.stack, self.language, self.stack.model.config).write(header)
            total = header.stat().st_size
        removed_prefixes = tuple(map(self.stack.prefix, removed))
        # If llama.cpp would misread the model without the removed blocks, the file has an empty block for each.
        keeps_empty_blocks = self.reason_to_keep_blocks(removed) is not None
        for key, parameter in self.stack.model.named_parameters():
            if key.startswith(removed_prefixes):
                if keeps_empty_blocks:
                    total += _ENTRY_BYTES + empty_bytes(parameter)
            else:
                total += _ENTRY_BYTES
                if key.removesuffix(".weight") not in layer_names:
                    total += self._unrounded_bytes(key, parameter)
        return total
