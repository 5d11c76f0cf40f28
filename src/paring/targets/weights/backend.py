"""Writing and scoring a language model's weights, layer by layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paring import migrations
from paring.calibration.blockwise.outcomes import OUTSIDE, BlockOutcomes
from paring.calibration.blockwise.selection import candidates
from paring.calibration.blockwise.window_scores import window_sums
from paring.calibration.blockwise.work import Outcome
from paring.data.tables.tokens import load_tokenizer
from paring.errors import ParingError, name_some
from paring.formats.coded import Coded, Format
from paring.graph.blocks import Stack, linear_layers, macs_of
from paring.graph.calls import without_tf32
from paring.graph.inputs import Inputs
from paring.graph.trees import first_tensor
from paring.layers.accounts import zero_share
from paring.layers.compressed import CompressedLayer, compressed_layers
from paring.layers.coverage import weights_of
from paring.layers.plain import plain_state
from paring.layers.recipe import note_fallback, recipe_of
from paring.plugins.registry import TASKS
from paring.system.allocator import return_freed_memory
from paring.system.files import PlainData, read_mapping
from paring.system.progress import Progress
from paring.targets.artifact import Artifact, Split
from paring.targets.backend import Account, Backend
from paring.targets.graphs import Graphs, LanguageParts
from paring.targets.timing import Timing
from paring.targets.weights.artifact import LanguageArtifact
from paring.targets.weights.writer import Writer


class WeightsBackend(Backend, ABC):
    """A backend whose file holds a language model's weights.

    `write_dense` must be called before anything else is written. It sets two attributes, from which the
    compression methods and `write` then work. `language` holds the run's tokenizer, device and other settings, and
    `stack` is the dense model, taken apart into its blocks. A backend that only opens a file, outside a run, has
    neither attribute.

    An artifact is a file that has been opened, so that it can be run and scored. A window is a stretch of tokens of
    the text on which it is scored. An `Outcome` holds compressed weights in `results`, and the pruning pattern of each
    pruned layer in `patterns`, both by the layer's name. "Callbacks" are the methods that run as Lightning callbacks.
    """

    writer_class: type[Writer]
    stack: Stack
    language: LanguageParts
    prunes_outside_blocks = True  # whether the file can hold pruned layers outside the blocks, such as the head

    @abstractmethod
    def load(self, path: Path, *, trusted: bool = False) -> nn.Module:
        """Return the model in a file, with its weights unpacked. Only a `trusted` file may run code that it brings."""

    @abstractmethod
    def formats_for(self, name: str, inputs: int, bits: int | None, *, pruned: bool) -> Sequence[Format]:
        """Return the formats that the layer `name` can take, with the fewest bits first.

        The layer normally gets the last of them. The others are for `quant.size_budget` to choose from, when the file
        must be smaller. If the result is empty, the layer is not quantized.

        `inputs` is the layer's number of input features. `bits` is the bit width that was set for this layer in
        particular, or None.
        """

    @abstractmethod
    def format_group(self, name: str) -> str:
        """Return a key that is the same for all layers that the runtime needs in one format."""

    @abstractmethod
    def bytes_without(self, layer_names: Collection[str], removed: Collection[int]) -> float:
        """Return the file's bytes without these layers' weights, and without the blocks numbered in `removed`."""

    def together(self, names: Collection[str]) -> Iterable[list[str]]:
        """Divide layers into the sets that the runtime needs in one format."""
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(self.format_group(name), []).append(name)
        return groups.values()

    def prepare(self, model: Any) -> None:
        """Change the dense model as the runtime needs, without changing what it computes."""

    def reason_to_keep_blocks(self, removed: Collection[int]) -> str | None:
        """Return why the runtime would misread the model without the `removed` blocks, or None if it would not."""
        return None

    def coded(self, name: str, layer: CompressedLayer) -> Coded:
        """Return the weight of a layer that a callback has quantized, as the file's codes."""
        raise NotImplementedError

    def outcome_of(self, model: nn.Module) -> Outcome:
        """Return the weights of the layers that callbacks have acted on."""
        masks = recipe_of(model).get("masks", {})  # the recipe records what has been done to the model
        outcome = Outcome(patterns={name: entry["pattern"] for name, entry in masks.items()})
        for name, layer in compressed_layers(model).items():
            if layer.weight_quantizer is not None:
                outcome.results[name] = self.coded(name, layer)
            elif name in masks:
                outcome.results[name] = layer.deployed().weight  # with its mask applied
        return outcome

    def writer_from_blocks(self, outcomes: BlockOutcomes | None) -> Writer:
        """Return a writer that holds the compressed weights in `outcomes`, or the dense weights if that is None.

        With `outcomes`, each dense block is freed as soon as the writer has its compressed weights. A removed block is
        left out, and the later blocks are renumbered. If the runtime would misread that, it is written as an empty
        block.
        """
        stack = self.stack
        removed = outcomes.work.removed if outcomes else []
        why_kept = self.reason_to_keep_blocks(removed)
        left_out = [] if why_kept else removed
        writer = self.writer_class(stack, self.language, stack.config_without(left_out))
        # These are the layers outside the blocks that a method may compress, such as the head.
        outside = {
            name: stack.model.get_submodule(name) for name in candidates(stack.model) if not stack.in_blocks(name)
        }

        def outcome(block_number: int | str) -> Outcome:  # OUTSIDE stands for the layers that are in no block
            return outcomes.read(block_number) if outcomes else Outcome()

        remaining = [index for index in stack.numbers if index not in left_out]
        for new_index, index in enumerate(remaining):
            block = stack.blocks[index]
            old_prefix = stack.prefix(index)
            new_prefix = stack.prefix(new_index)
            if index in removed:
                writer.add_empty(new_prefix, block)
                remark = f"it stays in the file as an empty block, which saves bytes but little time, since {why_kept}"
                # This records the remark for the run's summary.
                note_fallback(stack.model, old_prefix.removesuffix("."), remark, method="shrink")
                continue
            writer.add_part(linear_layers(block), block.state_dict(), outcome(index), old_prefix, new_prefix)
            if outcomes:
                block.to_empty(device="meta")
                return_freed_memory()
        writer.add_part(outside, stack.outside, outcome(OUTSIDE))
        return writer

    def _writer_from_whole_model(self, model: Any) -> Writer:
        """Return a writer that holds the weights of a model that was compressed as a whole, and not block by block."""
        writer = self.writer_class(self.stack, self.language, model.config)
        # A tied parameter has several keys, and is written only under the first.
        repeats = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
        state = {
            key: tensor.to(self.stack.dtype) if tensor.is_floating_point() else tensor
            for key, tensor in plain_state(model).items()
            if key not in repeats
        }
        writer.add_part(compressed_layers(model), state, self.outcome_of(model))
        return writer

    def artifact_of(self, path: Path, model: nn.Module, tokenizer: Any) -> LanguageArtifact:
        """Return the artifact of a model, on the run's device or else on the best one here."""
        if hasattr(self, "language"):  # within a run
            device = self.language.device
        else:
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return LanguageArtifact(path, model, tokenizer, device)

    def write_dense(self, graphs: Graphs, cache: Path, identity: Callable[[], object]) -> LanguageArtifact:
        """Set `language` and `stack` from the dense model, and return that model as an artifact.

        No file is written, since the model is scored in memory. So `cache` and `identity`, with which other backends
        reuse an earlier file, are not needed.
        """
        graph = graphs["model"]
        assert graph.options.language is not None
        self.language = graph.options.language
        # With no file, the path only serves as a name in the progress bar.
        dense = self.artifact_of(Path("the dense model"), graph.model, self.language.tokenizer)
        dense.answer_sample_prompts()  # before the model is taken apart
        self.prepare(graph.model)
        self.stack = dense.stack
        if self.language.dtype is not None:  # the model is held in float32, at 4 bytes a value, but ships in this type
            self.stack.dtype = self.language.dtype
            self.stack.dense_bytes = self.stack.dense_bytes * self.language.dtype.itemsize // 4
        dense.size = self.stack.dense_bytes
        return dense

    @torch.no_grad()
    def write(self, graphs: Graphs, folder: Path) -> LanguageArtifact:
        """Write the file, and refuse it unless it gives back the values that were written."""
        graph = graphs["model"]
        path = folder / self.target.file_name
        if graph.outcomes:  # the model was compressed block by block
            writer = self.writer_from_blocks(graph.outcomes)
        else:
            writer = self._writer_from_whole_model(graph.model)
        writer.write(path)
        return_freed_memory()
        artifact = self.open({"model": path})
        artifact.rows = writer.rows  # one row for each layer, for the run's summary
        artifact.written.figures["sparsity"] = zero_share(writer.rows)
        artifact.answer_sample_prompts()
        if differing := writer.differences(artifact.stack.model):
            raise ParingError(f"{path} gives back other values than were written, for {name_some(differing, 3)}")
        return artifact

    def open(self, files: Mapping[str, Path], *, threads: int | None = None) -> LanguageArtifact:
        """Load a file with its tokenizer. Outside a run, the tokenizer must be in the folder or beside the file."""
        path = files["model"]
        if hasattr(self, "language"):  # the run has its own tokenizer, and may trust the model's code
            model = self.load(path, trusted=self.language.is_trusted)
            return self.artifact_of(path, model, self.language.tokenizer)
        if not (path.is_dir() or path.with_name("tokenizer.json").is_file()):
            raise ParingError(f"Paring needs the run's tokenizer files beside {path}; {self.target.title} needs none")
        folder = path if path.is_dir() else path.parent
        try:
            tokenizer = load_tokenizer(str(folder.absolute()), pads=False)
            model = self.load(path)
        except ParingError as error:
            if "trust_remote_code" not in str(error.__cause__):
                raise
            advice = "if you trust it, load the folder in transformers with trust_remote_code=True"
            raise ParingError(f"{path} brings code of its own, which eval and predict never run; {advice}") from error
        return self.artifact_of(path, model, tokenizer)

    def metadata(self, path: Path) -> PlainData:
        """Return how the model's text is prepared. The file does not say, so this reads the run's summary beside it."""
        # Find the language models' task by what it needs, since a target does not name tasks.
        task = next(task for task in TASKS.values() if "language model" in task.needs)
        preprocessing = {"sequence_length": None, "start_token": True}
        summary_file = path.with_name("summary.json")
        if summary_file.is_file():
            summary = read_mapping(summary_file)
            preprocessing["sequence_length"] = summary["preprocessing"]["sequence_length"]
            # This is whether each window begins with the tokenizer's start token.
            preprocessing["start_token"] = migrations.has_start_token(summary, path)
        return {"task": {"kind": task.name}, "target": self.target.name, "classes": [], "preprocessing": preprocessing}

    @torch.no_grad()
    def outputs(self, split: Split, dense: Artifact, *others: Any) -> list[Iterable[Any]]:
        """Return the outputs of `dense` and then of each of the `others`, with one entry for each window.

        The logits are too many to keep. So an entry holds only a few sums over the window's tokens, such as that of
        their losses, from which the scores are computed. Each of the `others` also keeps its entries in `simulated`,
        where `simulated_outputs` reads them.
        """
        assert isinstance(dense, LanguageArtifact)
        last_hidden_states = [artifact.run(split) for artifact in (dense, *others)]
        with without_tf32():
            sums = window_sums(*last_hidden_states)
        if not torch.stack(sums).isfinite().all():
            raise ParingError("the model gives NaN or infinite outputs")
        # `sums` starts with each artifact's own statistics. Then follows each of the others' comparison with `dense`.
        count = len(last_hidden_states)
        scored = dense.scored_files(statistics=sums[:count], comparisons=sums[count:])
        for other, windows in zip(others, scored[1:], strict=True):
            other.simulated[split.name] = windows
        return scored

    def simulated_outputs(self, split: Split, model: nn.Module, file: Any) -> tuple[Iterable[Any], Iterable[Any]]:
        """Return the outputs of the compressed model and those of its file, both in the form that `outputs` gives.

        A model that was compressed block by block exists only as the file's weights, bit for bit. So the sums that
        PyTorch has computed from those weights stand for both.
        """
        if model is self.stack.model:  # the model was compressed block by block
            # The stored comparison is with the dense model, so it is dropped.
            same = [replace(window, comparison=None) for window in file.simulated[split.name]]
            return same, same
        trained = self.artifact_of(Path("the trained model"), model, self.language.tokenizer)
        # Here the file takes the dense model's place, as the reference with which the trained model is compared.
        of_file, of_model = self.outputs(split, file, trained)
        return of_model, of_file

    def account(self, model: nn.Module, shipped: Any) -> Account:
        """Return the summary's table of layers, and how much of `shipped`, the file's artifact, is compressed."""
        rows = shipped.rows  # the summary's row for each layer; "masked" is None in that of a layer that is not pruned
        recipe = recipe_of(model)
        weights_in_model = sum(weight.numel() for weight in weights_of(shipped.model).values())
        # The rows leave out the weights that no method may compress, so the first count is usually the larger. Taking
        # the larger of the two ensures that no share below exceeds 1.
        total = max(weights_in_model, sum(row["weights"] for row in rows))
        # A layer that is not quantized has 32 as its `weight_bits`.
        counts = {
            "pruned": sum(row["weights"] for row in rows if row["masked"] is not None),
            "quantized": sum(row["weights"] for row in rows if row["weight_bits"] < 32),
            "compressed": sum(row["weights"] for row in rows if row["weight_bits"] < 32 or row["masked"] is not None),
            "zeros": sum(row["weights"] * row["sparsity"] for row in rows),
        }
        coverage = {"weights": total, **{key: count / total for key, count in counts.items()}}
        return Account(rows, coverage, recipe.get("skipped", []), recipe.get("remarks", []))

    def macs(self, model: nn.Module, example: Inputs, artifact: Any) -> int:
        return first_tensor(example).shape[1] * macs_of(artifact.model)  # tokens times MACs for one token

    def time(
        self, artifacts: Sequence[Artifact], batch: Inputs, *, threads: int, seconds: float, progress: Progress | None
    ) -> list[Timing] | None:
        return None  # by default, no latency is measured
