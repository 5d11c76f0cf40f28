"""What a target needs to write its file: a model's graphs, and the options for exporting them.

A target is the runtime that the file is for. A graph is one function of the model that is exported.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from paring.calibration.blockwise.outcomes import BlockOutcomes
from paring.config.schema import PluginConfig
from paring.graph.axes import DynamicAxes
from paring.graph.inputs import Inputs
from paring.layers.compressed import NamedLayers, compressed_layers
from paring.system.files import PlainData
from paring.system.progress import OccasionalLines, Progress

Sizes = dict[str, int]
"""A size for each of some dynamic axes, by their names."""


@dataclass(frozen=True)
class LanguageParts:
    """Holds what a language model's file needs besides the weights, and the text on which the file is scored."""

    tokenizer: Any
    generation: Any
    """The model's settings for generating text."""
    windows: Mapping[str, Tensor]
    """The tokens of each split's text, cut into pieces of equal length, as [windows, tokens]."""
    dtype: torch.dtype | None
    """The type of the model's original weights, if the run holds them in another type."""
    quant: PluginConfig  # the config's `quant` section
    device: torch.device
    is_trusted: bool
    """Whether the model's own code may run when its file is loaded again."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """How a graph's file is to be written and checked."""

    metadata: PlainData = field(default_factory=dict)
    dynamic_axes: DynamicAxes | None = None
    """The axes to make dynamic, for each input. A key is the input's name, or its position written as text."""
    input_names: Sequence[str] | None = None
    largest: Mapping[str, int] = field(default_factory=dict)
    """The largest size that the file must take along each named axis, where that is known."""
    samples: Sequence[Inputs] = ()
    """Real batches on which the file must agree with the model."""
    suppression: PlainData | None = None
    """For a detector, the settings of the non-maximum suppression (NMS) that its file ends in.

    NMS starts from the best boxes, whose number is `candidates`. It removes those that overlap a better one by more
    than `iou`, and keeps up to `most` of those that score above `least_score`. With `best_only`, a box counts only for
    its best class. The model gives its boxes as shares of the input's `size`, which is [height, width], and the file
    gives them in pixels.
    """
    weight_storage: str = "portable"  # the config's `export.weight_storage`
    batch_size: int = 1
    usual: Sizes = field(default_factory=dict)
    """The usual size of each named axis. A target that chooses kernels times them at these sizes and `batch_size`."""
    progress: Progress = field(default_factory=OccasionalLines)
    around: Callable[[nn.Module], nn.Module] = lambda model: model
    """Wraps the model in a module that computes the file's outputs, if those are not the model's own."""
    language: LanguageParts | None = None  # set for a language model only
    unused_layers: Collection[str] = ()
    """The names of the model's layers that only its other graphs run, and that this file therefore lacks."""


@dataclass
class Graph:
    """One function of a model: the module that computes it, and an `example` of its inputs with one sample."""

    model: nn.Module
    example: Inputs
    options: ExportOptions = field(default_factory=ExportOptions)
    outcomes: BlockOutcomes | None = None
    """Each block's compressed weights, if the model was compressed block by block. `model` is then still dense."""

    @property
    def layers(self) -> NamedLayers:
        """The compressed layers that the graph runs."""
        layers = compressed_layers(self.model)
        return {name: layer for name, layer in layers.items() if name not in self.options.unused_layers}


Graphs = Mapping[str, Graph]
"""A model's graphs by their names. Most models have one, which is called `model`."""


def list_graphs_in_metadata(graphs: Graphs) -> Graphs:
    """Return the graphs. Unless there is just `model`, each one's metadata now lists the names of all."""
    if list(graphs) != ["model"]:
        for graph in graphs.values():
            graph.options = replace(graph.options, metadata={**graph.options.metadata, "graphs": list(graphs)})
    return graphs
