"""Wrapping the models of sentence-transformers as plain modules, and checking those against that library's answers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from paring.data.tables.tokens import Encoder, Text
from paring.errors import ParingError
from paring.graph.calls import call, evaluating
from paring.graph.trees import NamedTensors
from paring.scoring.logits import logits_of

_CHECKED_TEXTS = 8  # the module is compared with the library on this many texts, and on the longest one
_TOLERANCE = 1e-3  # as a share of the norm of each output


def _without_prompt(mask: Tensor, length: int) -> Tensor:
    """Return the attention mask without the first `length` tokens of each text.

    It replaces the library's own method for this, which has a branch that an exported file cannot hold.
    """
    return mask * (mask.cumsum(1) > length)


class _FromObject(nn.Module):
    """Wraps a `SentenceTransformer` so that it is called with tensors.

    The first `prompt_length` tokens of each text are the prompt, which the model's pooling may leave out.
    """

    def __init__(self, model: Any, prompt_length: int) -> None:
        super().__init__()
        self.model = model
        self._prompt = {"prompt_length": prompt_length} if prompt_length else {}
        for module in model.modules():
            if hasattr(module, "_exclude_prompt_from_mask"):
                module._exclude_prompt_from_mask = _without_prompt

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> NamedTensors:
        features = self.model({"input_ids": input_ids, "attention_mask": attention_mask, **self._prompt})
        width = getattr(self.model, "truncate_dim", None)  # the library's `encode` cuts embeddings to this width
        embedding = features["sentence_embedding"]
        return {"embedding": embedding if width is None else embedding[:, :width]}


class _FromCrossEncoder(nn.Module):
    """Wraps a `CrossEncoder` so that it is called with tensors. It applies the final activation of its `predict`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            features["token_type_ids"] = token_type_ids
        scores: Tensor = self.model(features)["scores"]
        activation = self.model.activation_fn
        return scores if activation is None else activation(scores)


@dataclass
class LibraryModel:
    """A model of sentence-transformers, `original`, with a plain `module` that computes the same.

    The module's inputs are the tokens that `tokenizer` makes of `prompt` followed by a text. `max_length` is the number
    of tokens at which the library cuts a text.
    """

    original: Any
    module: nn.Module
    tokenizer: Any
    max_length: int
    prompt: str

    @property
    def is_cross_encoder(self) -> bool:
        return isinstance(self.module, _FromCrossEncoder)

    def require_same_answers(self, encoder: Encoder, rows: list[Text]) -> None:
        """Refuse a model whose `encode` or `predict` does something that the module and the encoder leave out.

        Each of the `rows` is a tuple of one text or of a pair of texts, and `encoder` turns rows into tokens.
        """
        are_pairs = len(rows[0]) == 2
        if are_pairs != self.is_cross_encoder:
            raise ParingError("a CrossEncoder takes a list of pairs of texts, and a SentenceTransformer one of texts")
        longest = max(rows, key=lambda row: sum(map(len, row)))
        rows = [*rows[:_CHECKED_TEXTS], longest]
        if encoder.max_length < self.max_length:  # Paring cuts texts shorter than the library, so compare uncut ones
            rows = encoder.uncut(rows)
        if not rows:
            return
        method = "predict" if self.is_cross_encoder else "encode"
        library_inputs = rows if self.is_cross_encoder else [text for (text,) in rows]
        with evaluating(self.module):
            ours = logits_of(call(self.module, encoder(rows))).cpu()
            theirs = getattr(self.original, method)(
                library_inputs, convert_to_tensor=True, show_progress_bar=False, device="cpu"
            )
        theirs = torch.as_tensor(theirs).reshape(len(rows), -1)
        # Each row is compared relative to its own norm. The 1e-6 is the error that a row of zeros may have.
        if ours.shape != theirs.shape or ((ours - theirs).norm(dim=1) > _TOLERANCE * theirs.norm(dim=1) + 1e-6).any():
            raise ParingError(
                f"the model's {method}() gives other results than its modules do on the tokenizer's output, so the "
                "file would differ from it. Pass a module that does the missing step, with batches of its inputs"
            )


def as_library_model(model: Any) -> LibraryModel | None:
    """Wrap a `SentenceTransformer` or a `CrossEncoder`. Return None for any other model."""
    class_names = {base.__name__ for base in type(model).__mro__}
    if not class_names & {"SentenceTransformer", "CrossEncoder"}:
        return None
    prompt = model.prompts.get(model.default_prompt_name) or ""
    is_cross = "CrossEncoder" in class_names
    module = _FromCrossEncoder(model) if is_cross else _FromObject(model, prompt_tokens(model.tokenizer, prompt))
    return LibraryModel(model, module, model.tokenizer, model.max_seq_length, prompt)


def stated_length(length: int | None) -> int | None:
    """Return the limit of tokens that a model states, or None if it has none.

    A model without a limit may state a huge number instead.
    """
    return length if length and length <= 2**20 else None


def prompt_tokens(tokenizer: Any, prompt: str) -> int:
    """Return how many tokens at the start of each text belong to the prompt, as sentence-transformers counts them."""
    if not prompt:
        return 0
    tokens = tokenizer(prompt)["input_ids"]
    # A special token at the end, such as [SEP], will follow the whole text and so is no part of the prompt.
    return len(tokens) - 1 if tokens[-1] in tokenizer.all_special_ids else len(tokens)
