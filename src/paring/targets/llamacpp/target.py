"""Which GGML type each tensor can take, and what else a GGUF file holds."""

import tempfile
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from paring.formats.coded import Format
from paring.formats.ggml import GGML_TYPES, GgmlType
from paring.graph.experts import EXPERT
from paring.layers.recipe import note_fallback, note_skipped
from paring.targets.language import LanguageTarget
from paring.targets.llamacpp.gguf_file import GgufWriter
from paring.targets.llamacpp.vocabulary import Vocabulary

_ENTRY_BYTES = 128  # at most, for a tensor's name, shape and padding
_HEAD_BITS = 6


class LlamaCppTarget(LanguageTarget):
    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer)

    def writer(self, config: Any = None) -> GgufWriter:
        listed = getattr(self.generation, "eos_token_id", None)
        ends = dict.fromkeys([self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])])
        config = config or self.stack.model.config
        known = [end for end in ends if end is not None and end < config.vocab_size]
        return GgufWriter(self.stack.model, config, self.vocabulary, known)

    def formats_for(self, name: str, inputs: int, bits: int | None, *, pruned: bool) -> Sequence[Format]:
        """A layer that cannot take the type that was asked for gets the narrowest one with at least as many bits.

        The head gets at least 6 bits, as llama-quantize gives it, since its errors reach the logits directly.
        """
        model, asked = self.stack.model, GGML_TYPES.get(self.settings["format"]) if bits is None else None
        least = bits or (asked.bits if asked else self.settings["weight_bits"])
        if bits is None and name == self.stack.ends[0 if self.stack.is_tied else 1] and least < _HEAD_BITS:
            asked, least = None, _HEAD_BITS
        able: list[GgmlType] = [t for t in GGML_TYPES.values() if inputs % t.block == 0 and (t.has_zero or not pruned)]
        if not able:
            note_skipped(model, name, "quant", "its inputs are no multiple of 32, so it stays in 16 bits")
            return []
        widest = asked if asked in able else next(kind for kind in able if kind.bits >= least)
        if asked not in (None, widest):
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
        for key, parameter in (pair for pair in model.named_parameters() if not pair[0].startswith(gone)):
            layer = key.removesuffix(".weight")
            is_half = (
                hasattr(model.get_submodule(key.rpartition(".")[0]), "in_features") or layer in self.stack.ends
            ) and layer != key
            total += _ENTRY_BYTES + (
                0 if layer in forms else parameter.numel() * (2 if is_half and len(parameter) > 1 else 4)
            )
        return total
