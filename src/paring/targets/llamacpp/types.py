"""Which GGML type each tensor can take."""

import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from paring.formats.coded import Format
from paring.formats.ggml import GGML_TYPES, GgmlType
from paring.graph.experts import EXPERT
from paring.layers.recipe import note_fallback, note_skipped
from paring.targets.llamacpp.architectures import other_attention
from paring.targets.llamacpp.gguf_file import empty_bytes
from paring.targets.weights.backend import WeightsBackend

_ENTRY_BYTES = 128  # at most, for a tensor's name, shape and padding
_HEAD_BITS = {256: 6, 32: 5}  # the fewest, by the widest block that the head may have
_POSITIONS = 128
_TOLERATED = 0.005  # the divergence that wide blocks of activations may add


def _as_bytes(x: Tensor, block: int) -> Tensor:
    """Round as llama.cpp does before a product: to 8 bits, with one scale for each of the weight's blocks."""
    groups = x.reshape(*x.shape[:-1], -1, block)
    scale = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((groups / scale).round() * scale).flatten(-2)


class GgufTypes(WeightsBackend):
    """The part of the backend that chooses each tensor's type, and knows the file's size."""

    head_block = 256

    def try_head(self, states: Tensor) -> None:
        """Keep the K types from the head if they would harm its inputs, given the last block's output `states`.

        A few huge activations, as GPT-2 has there, leave few levels for the 255 others that share their scale.
        """
        head, losses = self.stack.model.get_output_embeddings(), []
        if head.weight.shape[1] % 256:
            return
        with self.stack.head_on_device():
            dense = self.stack.logits(states := states[:, -_POSITIONS:])[0].log_softmax(1)
            for block in _HEAD_BITS:
                with head.register_forward_pre_hook(lambda _, given, block=block: _as_bytes(given[0], block)):
                    rounded = self.stack.logits(states)[0].log_softmax(1)
                losses.append(F.kl_div(rounded, dense, reduction="batchmean", log_target=True))
        self.head_block = 32 if losses[0] - losses[1] > _TOLERATED else 256

    def needs_every_block(self, config: Any) -> str | None:
        return other_attention(config)

    def formats_for(self, name: str, inputs: int, bits: int | None, *, pruned: bool) -> Sequence[Format]:
        """A layer that cannot take the type that was asked for gets the narrowest one with at least as many bits.

        The head gets at least 6 bits, as llama-quantize gives it, since its errors reach the logits directly.
        """
        model, asked = self.stack.model, GGML_TYPES.get(self.language.quant.format) if bits is None else None
        least = bits or (asked.bits if asked else self.language.quant.weight_bits)
        is_head = name == self.stack.ends[0 if self.stack.is_tied else 1]
        if bits is None and is_head and least < _HEAD_BITS[self.head_block]:
            asked, least = None, _HEAD_BITS[self.head_block]
        able: list[GgmlType] = [t for t in GGML_TYPES.values() if inputs % t.block == 0 and (t.has_zero or not pruned)]
        able = [kind for kind in able if not is_head or kind.block <= self.head_block]
        if not able:
            note_skipped(model, name, "quant", "its inputs are no multiple of 32, so it stays in 16 bits")
            return []
        widest = asked if asked in able else next(kind for kind in able if kind.bits >= least)
        if is_head and self.head_block < 256 and least < 8 and asked is not widest:
            note_fallback(model, name, f"it is {widest.title}, since a K type would round its inputs too coarsely")
        elif asked not in (None, widest):
            cause = "its inputs are no multiple of 256" if inputs % asked.block else f"{asked.title} has no exact zero"
            note_fallback(model, name, f"it is {widest.title}, since {cause}")
        return [*(kind for kind in able if kind.bytes_for(1, inputs) < widest.bytes_for(1, inputs)), widest]

    def together(self, names: Collection[str]) -> Iterable[list[str]]:
        """A mixture's experts lie in one tensor."""
        sets: dict[str, list[str]] = {}
        for name in names:
            sets.setdefault(EXPERT.sub(r"\1.\3", name), []).append(name)
        return sets.values()

    def bytes_besides(self, forms: Collection[str], gone: tuple[str, ...]) -> float:
        with tempfile.TemporaryDirectory() as scratch:
            self.writer().write(header := Path(scratch, "header.gguf"))
            total = header.stat().st_size
        model = self.stack.model
        removed = [int(prefix.split(".")[-2]) for prefix in gone]
        if gone and self.needs_every_block(self.stack.config_without(removed)):
            total += sum(_ENTRY_BYTES + empty_bytes(p) for key, p in model.named_parameters() if key.startswith(gone))
        for key, parameter in (pair for pair in model.named_parameters() if not pair[0].startswith(gone)):
            layer = key.removesuffix(".weight")
            is_half = (
                hasattr(model.get_submodule(key.rpartition(".")[0]), "in_features") or layer in self.stack.ends
            ) and layer != key
            total += _ENTRY_BYTES + (
                0 if layer in forms else parameter.numel() * (2 if is_half and len(parameter) > 1 else 4)
            )
        return total
