"""Getting the text on which a language model is calibrated and scored, as windows: rows of tokens of one length.

The text comes from the files that a config names, or from a caller in Python, or the model writes it itself.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from paring.calibration.scans.tables import weights_hash
from paring.config.schema import Config, DataConfig
from paring.data.given import as_loader
from paring.data.tables.tokens import load_tokenizer
from paring.errors import ParingError
from paring.graph.devices import main_device
from paring.graph.trees import first_tensor
from paring.models import hugging_face
from paring.models.generation import sampled_windows
from paring.models.hugging_face import positions_in
from paring.models.language_models import load_language_model, window_length
from paring.sources.objects import Objects, are_texts
from paring.sources.taken import require_texts, text_length, tokenizer_of
from paring.system.digests import cache_key
from paring.system.files import write_bytes
from paring.system.progress import Progress
from paring.tasks.causal_lm.text_windows import (
    TextWindows,
    Windows,
    cut_into_windows,
    read_texts,
    text_windows,
    windows_in,
)

_GENERATED_WINDOWS = 8  # by default, the model writes this many windows for the test, and as many for validation
_LARGEST_BATCH = 4  # the largest batch size for windows that are passed from Python


def _generated_windows(
    config: Config, tokenizer: Any, length: int, existing_splits: Collection[str], progress: Progress
) -> Windows:
    """Return windows of `length` tokens that the model writes itself. They are cached on disk.

    The model writes the training split, and any other split whose name is not in `existing_splits`.
    """
    counts = {"train": config.calibration.samples}
    for split in ("test", "val"):
        if split not in existing_splits:
            counts[split] = config.data.get(f"{split}_windows") or _GENERATED_WINDOWS
    start_token = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if start_token is None:
        raise ParingError("the model cannot write its own text, since it has no start or end token; give data.train")
    model = load_language_model(config.model)
    path = Path(config.cache_dir, f"dense-text-{cache_key(weights_hash(model), counts, length)}.safetensors")
    if not path.exists():
        # With a GPU the model keeps its own dtype, and without one it runs in float32.
        model.to(main_device(config.trainer), None if torch.cuda.is_available() else torch.float32).eval()
        generated = sampled_windows(model, start_token, sum(counts.values()), length, progress)
        parts = generated.split(list(counts.values()))
        # Each part is cloned, since safetensors refuses tensors that share their memory.
        windows = {split: part.clone() for split, part in zip(counts, parts, strict=True)}
        write_bytes(path, safetensors.torch.save(windows))
    return safetensors.torch.load(path.read_bytes())


def load_windows(config: Config, progress: Progress) -> TextWindows:
    """Load the config's texts as windows. Without `data.train`, the model writes the splits that are missing."""
    model = config.model
    settings = config.data
    configuration = hugging_face.configuration(model)
    hugging_face.refuse_encoder_decoder(configuration, model.name)
    if not hugging_face.takes_text(model):
        raise ParingError(f"data=text needs a language model, which model.name={model.name} is not")
    length = window_length(hugging_face.most_tokens(model), settings.sequence_length)
    tokenizer = load_tokenizer(model.name, **hugging_face.hub_options(model), pads=False)
    vocabulary_size = configuration.vocab_size
    if len(tokenizer) > vocabulary_size:
        raise ParingError(f"the tokenizer has {len(tokenizer):,} tokens, but the model only {vocabulary_size:,}")
    paths = settings.picked("train", "val", "test")  # a dict of these three settings
    texts = {split: read_texts(Path(path), tokenizer) for split, path in paths.items() if path}
    if "train" in texts:
        return text_windows(texts, settings, tokenizer, length)  # sets a missing split aside from the training text
    from_files = windows_in(texts, settings, tokenizer, length)
    generated = _generated_windows(config, tokenizer, length, from_files.keys(), progress)
    # The training windows come from no file, so they are not searched for text that they share with the test.
    data = TextWindows(from_files | generated, settings, tokenizer, allow_overlap=True)
    if "test" not in from_files:
        data.notes.append("The scores are on text that the model wrote itself; see data.test.")
    return data


def _sequences(batches: Any, name: str) -> list[Tensor]:
    """Return each sample's tokens, without its padding. `name` is the argument that `batches` was passed as."""
    sequences = []
    # The batch size is only for reading, and does not affect the result.
    for batch in as_loader(batches, name, batch_size=64, shuffled=False):
        inputs = batch if isinstance(batch, Mapping) else {"input_ids": first_tensor(batch)}
        tokens = inputs.get("input_ids")
        if not isinstance(tokens, Tensor) or tokens.is_floating_point():
            raise ParingError(f"a language model takes texts or tensors of input_ids, which `{name}` does not hold")
        masks = torch.atleast_2d(inputs.get("attention_mask", torch.ones_like(tokens))).bool()
        sequences += [row[mask].long().cpu() for row, mask in zip(torch.atleast_2d(tokens), masks, strict=True)]
    return sequences


def take_windows(objects: Objects, settings: DataConfig) -> TextWindows:
    """Return the texts or the tokens that were passed from Python, as windows.

    Each split's token sequences are joined and then cut into windows. A window is as long as the longest sequence, if
    the model and every split allow that. So sequences that all have the same length become the windows themselves.
    """
    settings = settings.changed(batch_size=min(settings.batch_size, _LARGEST_BATCH))
    if are_texts(objects.data):
        require_texts(objects)  # refuses other splits that are not texts too
        texts = {split: "\n\n".join(paragraphs) for split, paragraphs in objects.splits.items()}
        return text_windows(texts, settings, tokenizer_of(objects, pads=False), text_length(objects, settings))
    # The user passed the training split as the argument `data`, so that is what an error calls it.
    sequences = {
        split: _sequences(batches, "data" if split == "train" else split) for split, batches in objects.splits.items()
    }
    longest = max(len(tokens) for samples in sequences.values() for tokens in samples)
    streams = {split: torch.cat(samples) for split, samples in sequences.items()}
    shortest_stream = min(map(len, streams.values()))  # every split must fill at least one window
    # `positions_in` gives the most tokens that the model takes, if it has a limit.
    length = min(longest, positions_in(objects.model_config) or longest, shortest_stream)
    windows = {split: cut_into_windows(stream, length) for split, stream in streams.items()}
    try:
        tokenizer = tokenizer_of(objects, pads=False)
    except ParingError:
        if objects.tokenizer is not None:  # the caller has named a tokenizer, which does not load
            raise
        tokenizer = None  # data that is already tokens needs no tokenizer
    return TextWindows(windows, settings, tokenizer)
