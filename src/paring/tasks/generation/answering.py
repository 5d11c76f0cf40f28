"""Generating a batch's texts, either with the exported files or with the model in PyTorch.

A task supplies a `Generate` function, which is also copied into a run's `predict.py`. It calls two graphs, "encoder"
and "decoder", each of which is exported as a file. A source is what a text is generated from, such as a clip of speech.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from paring.graph.calls import evaluating, without_tf32
from paring.graph.trees import NamedTensors
from paring.layers.compressed import Deployed, compressed_layers
from paring.system.files import PlainData
from paring.targets.runner import Runner
from paring.tasks.generation.graphs import layout_of, runs_in_torch
from paring.tasks.generation.network import EncoderDecoder
from paring.tasks.generation.standalone import Runs

Generate = Callable[[Runs, PlainData, list[Any]], dict[str, Any]]
"""Takes a function that runs each graph, the metadata, and a batch's source as arrays. It returns {"tokens": ...}, with
a row for each sample. The shorter rows are padded with -1."""
DECODER_INPUT = "decoder_input_ids"
"""The input that only teacher forcing reads. A batch's other inputs are its source."""


def padded(rows: Sequence[Any], padding: int = -1) -> Tensor:
    """Return lists of integers as one tensor of [rows, longest]."""
    tensors = [torch.as_tensor(row, dtype=torch.int64) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=padding)


def _source_of(inputs: NamedTensors) -> list[Any]:
    return [x.cpu().numpy() for name, x in inputs.items() if name != DECODER_INPUT]


def generated_by_files(generate: Generate, runners: Mapping[str, Runner], inputs: NamedTensors) -> NamedTensors:
    """Return the tokens that the files generate. Each sample runs alone, as it does in `predict.py`."""

    def run(runner: Runner, arrays: list[Any]) -> dict[str, Any]:
        outputs = runner.run(dict(zip(runner.names, arrays, strict=True)))
        return dict(zip(runner.output_names, outputs, strict=True))

    runs = {name: partial(run, runner) for name, runner in runners.items()}
    about = runners["encoder"].metadata
    rows = []
    for sample in zip(*_source_of(inputs), strict=True):
        batch_of_one = [x[None] for x in sample]
        rows.append(generate(runs, about, batch_of_one)["tokens"][0])
    return {"tokens": padded(rows)}


@contextmanager
def _weights_computed_once(model: nn.Module) -> Iterator[None]:
    """Keep each layer's masked and rounded weight, which it would otherwise compute again for every token.

    A layer's method `deployed` computes that weight. Within the context, an attribute of the same name hides it.
    """

    def kept(deployed: Deployed, *, observe: bool = False) -> Deployed:
        return deployed

    layers: list[Any] = list(compressed_layers(model).values())
    for layer in layers:
        layer.deployed = partial(kept, layer.deployed())
    try:
        yield
    finally:
        for layer in layers:
            del layer.deployed


class Generating(nn.Module):
    """Wraps a model, so that its forward pass generates text as its files do.

    `about` is the metadata that the files would have. `encoder_inputs` names the inputs of the encoder's graph.
    """

    def __init__(
        self, model: EncoderDecoder, generate: Generate, about: PlainData, encoder_inputs: Sequence[str]
    ) -> None:
        super().__init__()
        self.model = model
        self.generate = generate
        self.about = {**about, **layout_of(model)}
        self.encoder_inputs = encoder_inputs

    def forward(self, inputs: NamedTensors) -> NamedTensors:
        with evaluating(self.model), without_tf32(), _weights_computed_once(self.model):
            outputs = self.generate(runs_in_torch(self.model, self.encoder_inputs), self.about, _source_of(inputs))
        return {"tokens": torch.as_tensor(outputs["tokens"])}
