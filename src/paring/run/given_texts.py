"""Texts and tokens that are passed to `paring.compress`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from paring.data.given import as_loader
from paring.data.tables.text_rows import Rows
from paring.data.tables.texts import TextData
from paring.data.tables.tokens import Encoder, load_tokenizer
from paring.errors import ParingError
from paring.graph.trees import first_tensor
from paring.models.hugging_face import positions_in
from paring.tasks.causal_lm.text_windows import TextWindows, text_windows
from paring.tasks.embedding.objects import LibraryModel
from paring.tasks.token_classification.source import TaggedTexts

_USUAL_LENGTH = 512
Splits = Mapping[str, Any]


def are_texts(data: Any) -> bool:
    return isinstance(data, list | tuple) and len(data) > 0 and all(isinstance(text, str) for text in data)


def are_pairs(data: Any) -> bool:
    return isinstance(data, list | tuple) and len(data) > 0 and all(are_texts(p) and len(p) == 2 for p in data)


def _length(model: Any, settings: Mapping[str, Any]) -> int:
    most = positions_in(getattr(model, "config", None))
    return min(settings["max_length"] or _USUAL_LENGTH, most or settings["max_length"] or _USUAL_LENGTH)


def _tokenizer(model: Any, given: Any, *, pads: bool) -> Any:
    """Return a copy of the given tokenizer, or the one that is named or that was saved with the model."""
    if not (tokenizer := given or getattr(model, "name_or_path", None)):
        raise ParingError("texts need a tokenizer; pass one of transformers' as `tokenizer`")
    return load_tokenizer(tokenizer, pads=pads, pad_id=getattr(getattr(model, "config", None), "pad_token_id", None))


def _require_texts(splits: Splits, *, paired: bool = False) -> None:
    if not all(map(are_pairs if paired else are_texts, splits.values())):
        what = "pairs of texts" if paired else "texts"
        raise ParingError(f"`data` is a list of {what}, so `val` and `test` must be lists of {what} too")


def given_texts(
    model: Any, splits: Splits, tokenizer: Any, settings: Mapping[str, Any], kind: str, library: LibraryModel | None
) -> TextData:
    """Return texts or pairs of them, without labels, in batches of like length."""
    _require_texts(splits, paired=(paired := are_pairs(splits["train"])))
    rows = Rows(columns=["text", "text_pair"] if paired else ["text"])
    for split, texts in splits.items():
        rows.splits[split] = list(range(len(rows.texts), len(rows.texts) + len(texts)))
        rows.texts += [tuple(text) if paired else (text,) for text in texts]
    prompt = "" if library is None else library.prompt
    encoder = Encoder(_tokenizer(model, tokenizer, pads=True), _length(model, settings), rows.columns, None, prompt)
    shares = {key: settings[key] for key in ("batch_size", "val_share", "test_share")}
    names = (
        getattr(getattr(model, "config", None), "id2label", {}).values() if "Classif" in type(model).__name__ else ()
    )
    if library is not None and library.is_cross_encoder:
        names = list(library.original.config.id2label.values())
        kind = kind if len(names) == 1 else "fidelity"
    tags = kind == "token_classification" or (kind == "auto" and "TokenClassif" in type(model).__name__)
    data = (TaggedTexts if tags else TextData)(rows, None, list(names), encoder, seed=settings["split_seed"], **shares)
    data.task = {"kind": "embedding", "metric": "neighbours"} if kind == "embedding" else {"kind": "fidelity"}
    if paired and len(names) == 1 and kind in ("auto", "embedding"):
        data.task = {"kind": "embedding", "metric": "rank"}
    data.task = {"kind": "token_classification", "unlabelled": True} if tags else data.task
    return data


def _sequences(batches: Any, name: str) -> list[Tensor]:
    """Return each sample's tokens, without its padding."""
    found: list[Tensor] = []
    for batch in as_loader(batches, name, 64, shuffled=False):
        named = batch if isinstance(batch, Mapping) else {"input_ids": first_tensor(batch)}
        if not isinstance(tokens := named.get("input_ids"), Tensor) or tokens.is_floating_point():
            raise ParingError(f"a language model takes texts or tensors of input_ids, which `{name}` does not hold")
        kept = torch.atleast_2d(named.get("attention_mask", torch.ones_like(tokens))).bool()
        found += [row[mask].long().cpu() for row, mask in zip(torch.atleast_2d(tokens), kept, strict=True)]
    return found


def given_windows(model: Any, splits: Splits, tokenizer: Any, settings: Mapping[str, Any]) -> TextWindows:
    """Return a language model's windows. Sequences of one length are the windows; others are joined and cut."""
    length, settings = _length(model, settings), {**settings, "batch_size": min(settings["batch_size"], 4)}
    if are_texts(splits["train"]):
        _require_texts(splits)
        tokenizer = _tokenizer(model, tokenizer, pads=False)
        texts = {split: "\n\n".join(texts) for split, texts in splits.items()}
        return text_windows(texts, settings, tokenizer, length)
    sequences = {split: _sequences(part, "data" if split == "train" else split) for split, part in splits.items()}
    longest = max(len(tokens) for part in sequences.values() for tokens in part)
    streams = {split: torch.cat(part) for split, part in sequences.items()}
    length = min(longest, positions_in(model.config) or longest, *map(len, streams.values()))
    windows = {split: x[: len(x) // length * length].reshape(-1, length) for split, x in streams.items()}
    try:
        tokenizer = _tokenizer(model, tokenizer, pads=False)
    except ParingError:
        if tokenizer is not None:
            raise
    return TextWindows(windows, settings, tokenizer)
