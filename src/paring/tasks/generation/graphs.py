"""The two graphs that generate text, made from the layers of an `EncoderDecoder`.

The encoder's graph runs once for each source, which is a clip of speech or a text. It gives the "memory": the keys and
values of each cross-attention, and for a text the bias that hides its padding. The "cache" has each self-attention's
keys and values for the earlier tokens. The decoder's graph runs once for each token:

    inputs     token, position, [source_ids], the memory, the cache
    outputs    logits, the cache with this token's keys and values, [source_embeddings]

The items in brackets exist only if the source is a text. That is embedded by the table which the decoder and the head
use too. The table is stored only once, in the decoder's file, which therefore looks up `source_ids` for the encoder.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paring.graph.calls import evaluating
from paring.graph.trees import NamedTensors
from paring.layers.compressed import compressed_layers
from paring.system.files import PlainData
from paring.targets.graphs import ExportOptions, Graph, Graphs
from paring.tasks.generation.blocks import CrossAttention, FeedForward, SelfAttention
from paring.tasks.generation.network import EncoderDecoder

_CHECKED_TOKENS = (1, 5, 12)  # the decoder's file is checked on real samples after so many of their tokens


def memory_of(model: EncoderDecoder, inputs: NamedTensors) -> NamedTensors:
    """Compute the encoder's graph, which gives the memory."""
    source, bias = model.encoded(*inputs.values())
    memory = {}
    for index, block in enumerate(model.decoder.blocks):
        if isinstance(block, CrossAttention):
            memory[f"source_keys.{index}"], memory[f"source_values.{index}"] = block.keys_and_values(source)
    if bias is not None:
        memory["source_bias"] = bias
    return memory


def decoder_step(model: EncoderDecoder, inputs: NamedTensors) -> NamedTensors:
    """Compute the decoder's graph, for one new token of each sample."""
    decoder = model.decoder
    position = inputs["position"]
    x = decoder.with_positions(model.embedded(model.tokens, inputs["token"]), position)
    bias = None  # T5's relative bias, which the first self-attention computes and the others reuse
    cache = {}
    for index, block in enumerate(decoder.blocks):
        if isinstance(block, SelfAttention):
            keys = inputs[f"past_keys.{index}"]
            values = inputs[f"past_values.{index}"]
            if bias is None and decoder.relative_bias is not None:
                places = torch.arange(keys.shape[2] + 1, device=x.device)  # of the earlier tokens and this one
                bias = decoder.relative_bias(places[None, None, :] - position[:, None, None])
            x, cache[f"keys.{index}"], cache[f"values.{index}"] = block.step(x, keys, values, bias)
        elif isinstance(block, CrossAttention):
            keys = inputs[f"source_keys.{index}"]
            values = inputs[f"source_values.{index}"]
            x = block.step(x, keys, values, inputs.get("source_bias"))
        elif isinstance(block, FeedForward):  # any other block has been removed
            x = block(x)
    outputs = {"logits": model.logits_of(decoder.last_norm(x)), **cache}
    if "source_ids" in inputs:
        outputs["source_embeddings"] = model.embedded(model.get_submodule("source_tokens"), inputs["source_ids"])
    return outputs


def layout_of(model: EncoderDecoder) -> PlainData:
    """Return the names and shapes of the cache's and the memory's tensors, for one sample. None is the length.

    `embeds_source` says whether the decoder's graph has the input `source_ids`.
    """
    cache: dict[str, list[int | None]] = {}
    memory: dict[str, list[int | None]] = {}
    for index, block in enumerate(model.decoder.blocks):
        if isinstance(block, SelfAttention):
            for name in ("past_keys", "past_values"):
                cache[f"{name}.{index}"] = [block.head_count, None, block.head_width]
        elif isinstance(block, CrossAttention):
            memory[f"source_keys.{index}"] = [block.head_count, block.head_width, None]
            memory[f"source_values.{index}"] = [block.head_count, None, block.head_width]
    embeds_source = hasattr(model, "source_tokens")
    if embeds_source:
        memory["source_bias"] = [1, 1, None]
    return {"cache": cache, "memory": memory, "embeds_source": embeds_source}


def _decoder_inputs(model: EncoderDecoder, memory: NamedTensors, tokens: Tensor) -> list[NamedTensors]:
    """Feed one sample's `tokens` to the decoder in turn, and return the inputs of its graph for each."""
    layout = layout_of(model)
    cache = {name: tokens.new_zeros(1, heads, 0, width).float() for name, (heads, _, width) in layout["cache"].items()}
    # Any tokens will do as `source_ids`, since the step's logits do not depend on them.
    source_ids = {"source_ids": tokens[None, :2]} if layout["embeds_source"] else {}
    steps = []
    for position, token in enumerate(tokens):
        steps.append({"token": token[None], "position": tokens.new_tensor([position]), **source_ids, **memory, **cache})
        outputs = decoder_step(model, steps[-1])
        cache = {name: outputs[name.removeprefix("past_")] for name in cache}
    return steps


def _with_forward(model: EncoderDecoder, function: Callable[..., NamedTensors]) -> EncoderDecoder:
    """Return a view of the model whose forward pass is `function`. It has the same layers, under the same names."""
    view = copy.copy(model)
    view.__class__ = type(type(model).__name__, (type(model),), {"forward": function})
    return view


def _length_axis(shape: list[int | None]) -> int:
    """Return the axis that holds the length in a batch, given one sample's shape from `layout_of`."""
    return 1 + shape.index(None)  # the batch's own axis comes first


def runs_in_encoder(model: EncoderDecoder, name: str) -> bool:
    """Return whether the layer of this name belongs to the encoder's graph."""
    parent, _, layer = name.rpartition(".")
    computes_memory = isinstance(model.get_submodule(parent), CrossAttention) and layer in ("key", "value")
    return computes_memory or name.startswith(("encoder.", "stem."))


def two_graphs(
    model: EncoderDecoder,
    samples: Sequence[tuple[NamedTensors, Tensor]],
    encoder_axes: dict[str, dict[int, str]],
    options: ExportOptions,
) -> Graphs:
    """Return the graphs `encoder` and `decoder`.

    Each of the `samples` is the inputs of the encoder's graph for one source, with some tokens of its text. The first
    is the example to export with. `encoder_axes` are the dynamic axes of those inputs.
    """
    layout = layout_of(model)
    decoder_samples = []
    with evaluating(model):
        for inputs, tokens in samples:
            # The tokens are repeated, since an example's text may be too short.
            repeated = tokens[torch.arange(max(_CHECKED_TOKENS) + 1) % len(tokens)]
            by_position = _decoder_inputs(model, memory_of(model, inputs), repeated)
            decoder_samples += [by_position[position] for position in reversed(_CHECKED_TOKENS)]
    decoder_axes = {name: {_length_axis(shape): "past"} for name, shape in layout["cache"].items()}
    decoder_axes |= {name: {_length_axis(shape): "source"} for name, shape in layout["memory"].items()}
    if layout["embeds_source"]:
        decoder_axes["source_ids"] = {1: "source_tokens"}
    in_encoder = {name for name in compressed_layers(model) if runs_in_encoder(model, name)}
    in_decoder = compressed_layers(model).keys() - in_encoder
    shared = replace(options, metadata={**options.metadata, **layout}, input_names=None)
    encoder_samples = [inputs for inputs, _ in samples]
    encoder_options = replace(shared, samples=encoder_samples, dynamic_axes=encoder_axes, unused_layers=in_decoder)
    decoder_options = replace(
        shared, samples=decoder_samples, dynamic_axes=decoder_axes, unused_layers=in_encoder, largest={}
    )
    return {
        "encoder": Graph(_with_forward(model, memory_of), encoder_samples[0], encoder_options),
        "decoder": Graph(_with_forward(model, decoder_step), decoder_samples[0], decoder_options),
    }


def runs_in_torch(model: EncoderDecoder, encoder_inputs: Sequence[str]) -> dict[str, Callable[[list[Any]], PlainData]]:
    """Return a function that computes each graph in PyTorch. It takes and gives NumPy arrays, as a file's does."""
    layout = layout_of(model)
    source_ids = ["source_ids"] if layout["embeds_source"] else []
    decoder_inputs = ["token", "position", *source_ids, *layout["memory"], *layout["cache"]]
    device = model.head.weight.device

    def run(function: Callable[..., NamedTensors], names: Sequence[str], arrays: list[Any]) -> PlainData:
        inputs = {name: torch.as_tensor(array, device=device) for name, array in zip(names, arrays, strict=True)}
        return {name: y.cpu().numpy() for name, y in function(model, inputs).items()}

    return {"encoder": partial(run, memory_of, encoder_inputs), "decoder": partial(run, decoder_step, decoder_inputs)}
