"""Loading and saving Hugging Face tokenizers, and turning texts into a model's padded inputs with them."""

import copy
import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from paring.errors import ParingError
from paring.graph.trees import NamedTensors
from paring.system.files import PlainData, read_mapping, write_bytes
from paring.system.manifest import Manifest

Text = tuple[str, ...]
"""One text, or a pair."""


def _processors_template(name: str, revision: str | None) -> str | None:
    """Return the chat template in the files of a model's processor, or None.

    A model that also takes images keeps its template there, and not with its tokenizer.
    """
    from transformers.utils import cached_file

    path = cached_file(
        name,
        "chat_template.json",
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return None if path is None else read_mapping(Path(path)).get("chat_template")


def load_tokenizer(
    name: Any,
    *,
    trust_remote_code: bool = False,
    revision: str | None = None,
    pads: bool = True,
    pad_id: int | None = None,
    side: str = "right",
) -> Any:
    """Load the tokenizer that `name` names. If `name` is a tokenizer itself, copy it.

    With `pads`, it is set up to pad as the model expects: on `side`, and with the token `pad_id` if that is given.
    """
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise ParingError("texts need the hf extra: pip install '.[hf]' in Paring's folder") from error
    is_tokenizer = callable(name)
    try:
        if is_tokenizer:
            tokenizer = copy.deepcopy(name)
        else:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)
    except Exception as error:  # the hub, the files and each tokenizer have errors of their own
        raise ParingError(f"cannot load a tokenizer from {name}: {str(error).strip()[:400]}") from error
    # For a folder that has no tokenizer, transformers makes up one with hardly more than the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ParingError(f"{name} has no tokenizer; save one there, or name another as data.tokenizer")
    if not is_tokenizer and not tokenizer.chat_template:  # only a name can lead to a processor's files
        tokenizer.chat_template = _processors_template(name, revision)
    if not pads:
        return tokenizer
    if pad_id is not None and pad_id != tokenizer.pad_token_id:
        if pad_id >= len(tokenizer):
            raise ParingError(f"the model pads with the token {pad_id}, which the tokenizer of {name} lacks")
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = side
    if tokenizer.pad_token is None:
        raise ParingError(f"the tokenizer of {name} has no token to pad with")
    return tokenizer


def vocabulary_digest(tokenizer: Any) -> str:
    """Return a hash of the tokens and their ids, by which a tokenizer is recognised."""
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()[:16]


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Write a tokenizer's files into a folder, and enter them in its manifest, which lists what Paring wrote."""
    # The files' names are known only once they are saved, and must be claimed before anything is overwritten.
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        files = [path for path in Path(scratch).iterdir() if path.is_file()]
        Manifest(folder).claim(path.name for path in files)
        for path in files:
            write_bytes(folder / path.name, path.read_bytes())


@dataclass(eq=False)
class Encoder:
    """Turns texts into a model's inputs, padded to the longest of their batch.

    `columns` and `label` name the table's columns of texts and of labels. `prompt` goes before each text. The inputs
    include `token_type_ids` only if the tokenizer uses them to tell the two texts of a pair apart.
    """

    tokenizer: Any
    max_length: int
    columns: list[str]
    label: Any  # a column's name, a list of them for several labels, or None
    prompt: str = ""

    def __post_init__(self) -> None:
        paired = len(self.columns) > 1
        self.names = ["input_ids", "attention_mask"]  # the names of the model's inputs
        if paired and any(self.tokenizer("a", "a").get("token_type_ids", ())):  # tried on a made-up pair
            self.names.append("token_type_ids")
        # The fewest tokens that an input can be cut to: the special ones, and one for each text.
        self.shortest: int = self.tokenizer.num_special_tokens_to_add(paired) + len(self.columns)
        if self.max_length < self.shortest:
            raise ParingError(f"data.max_length={self.max_length} leaves no room beside the special tokens")

    def _encoded(self, texts: Sequence[Text], most_tokens: int) -> Any:
        """Return the tokenizer's lists for these texts, cut to `most_tokens` tokens and not padded."""
        # A tokenizer takes one list for each column. For pairs, those are all the first texts and all the second ones.
        # An empty text is passed as a space.
        columns = ([(self.prompt + text) or " " for text in column] for column in zip(*texts, strict=True))
        return self.tokenizer(*columns, truncation=True, max_length=most_tokens)

    def lengths(self, texts: Sequence[Text]) -> list[int]:
        """Return the number of tokens in each text, or `max_length + 1` for a text that is too long."""
        return list(map(len, self._encoded(texts, self.max_length + 1)["input_ids"]))

    def uncut(self, texts: Sequence[Text]) -> list[Text]:
        """Return those of the texts that are not cut short."""
        return [text for text, length in zip(texts, self.lengths(texts), strict=True) if length <= self.max_length]

    def __call__(self, texts: Sequence[Text], most_tokens: int | None = None) -> NamedTensors:
        """Return the inputs as [texts, length], with each text cut to `most_tokens` tokens if that is given."""
        encoded = self._encoded(texts, min(most_tokens or self.max_length, self.max_length))
        # A text without any token becomes one token of padding, which the model attends to.
        encoded["attention_mask"] = [[1] * max(len(ids), 1) for ids in encoded["input_ids"]]
        inputs = {}
        for name in self.names:
            padding = self.tokenizer.pad_token_id if name == "input_ids" else 0
            rows = [torch.tensor(row or [padding]) for row in encoded[name]]
            inputs[name] = pad_sequence(
                rows, batch_first=True, padding_value=padding, padding_side=self.tokenizer.padding_side
            )
        return inputs

    def describe(self) -> PlainData:
        """Return the settings as plain data, for an exported file's metadata."""
        description = {
            "tokenizer": vocabulary_digest(self.tokenizer),
            "max_length": self.max_length,
            "text": self.columns,
            "label": self.label,
        }
        if self.prompt:
            description["prompt"] = self.prompt
        if self.tokenizer.padding_side == "left":
            description["padding"] = "left"
        return description

    def save(self, folder: Path) -> None:
        """Set the tokenizer to cut texts at `max_length`, and write its files into the folder."""
        self.tokenizer.model_max_length = self.max_length
        if hasattr(self.tokenizer, "backend_tokenizer"):  # so that tokenizer.json cuts too, if it is used by itself
            self.tokenizer.backend_tokenizer.enable_truncation(self.max_length)
        save_tokenizer(self.tokenizer, folder)

    @classmethod
    def beside(cls, file: Path, description: PlainData) -> "Encoder":
        """Return the encoder that `save` left in the file's folder, and refuse one that differs from `description`.

        `file` is an exported model, and `description` is what `describe` gave for its metadata.
        """
        if not (file.parent / "tokenizer_config.json").is_file():
            raise ParingError(f"{file} takes tokens, so it needs the run's tokenizer files beside it")
        tokenizer = load_tokenizer(str(file.parent), side=description.get("padding", "right"))
        encoder = cls(
            tokenizer,
            description["max_length"],
            description["text"],
            description["label"],
            description.get("prompt", ""),
        )
        if encoder.describe() != description:
            raise ParingError(f"the tokenizer in {file.parent} is not the one that {file.name} was made with")
        return encoder
