"""From compressed layers to the file that ships, with an account of what it holds."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from paring.calibration.blockwise.block_fit import Outcome, Work, weight_in
from paring.errors import WrongFileError, name_some
from paring.formats.coded import Coded
from paring.formats.nm import check_sparsity
from paring.graph.weights import turned
from paring.layers.compressed import compressed_layers
from paring.layers.plain import plain_state
from paring.layers.recipe import note_fallback, recipe_of
from paring.records.summaries import LayerRow
from paring.run.language.callbacks import outcome_of
from paring.run.language.plans import candidates
from paring.run.language.walk import OUTSIDE, read_outcome
from paring.targets.language import LanguageTarget, Writer


class Shipment:
    def __init__(self, model: nn.Module, writer: Writer) -> None:
        self.writer, self.recipe, self.rows = writer, recipe_of(model), list[LayerRow]()
        self.broken: list[str] = []
        """The layers that lack the pattern which they were given."""

    def add(
        self,
        layers: Mapping[str, nn.Module],
        state: Mapping[str, Tensor],
        outcome: Outcome,
        old: str = "",
        new: str = "",
    ) -> None:
        """Add a part of the model. Its names are given without their prefix, which is `old` and becomes `new`."""
        for name, layer in layers.items():
            result = outcome.results[name] if name in outcome.results else turned(layer, state[f"{name}.weight"])
            self.writer.add_weight(new + name, layer, result)
            weight, pattern = weight_in(result), outcome.patterns.get(name)
            holds, zeros = pattern and check_sparsity(weight, **pattern), int((weight == 0).sum()) / weight.numel()
            if pattern and not holds:
                self.broken.append(old + name)
            row = LayerRow(
                name=old + name,
                weights=weight.numel(),
                shape=list(weight.shape),
                sparsity=zeros,
                masked=zeros if name in outcome.patterns else None,
                pattern=f"{pattern['n']}:{pattern['m']}" if pattern and holds else None,
                weight_bits=32,
                activation_bits=32,
            )
            if isinstance(result, Coded):
                row.update({"weight_bits": result.form.bits, "format": result.form.title})
                row["activation_bits"] = 8 if getattr(result.form, "rounds_inputs", False) else 32
            self.rows.append(row)
        for key, tensor in state.items():
            changed = outcome.results.get(key)
            self.writer.add(new + key, tensor if changed is None else weight_in(changed).to(tensor.dtype))

    def write(self, path: Path) -> None:
        if self.broken:
            raise WrongFileError(f"the weights lack the pruning pattern of {name_some(self.broken)}")
        self.writer.write(path)


def from_blocks(target: LanguageTarget, work: Work, results: Path | None) -> Shipment:
    """Take the outcomes in the folder `results`, and free each dense block. Without one, take the dense model."""
    stack = target.stack
    cause = target.needs_every_block(stack.config_without(work.removed)) if work.removed else None
    gone = [] if cause else work.removed
    shipment = Shipment(stack.model, target.writer(stack.config_without(gone)))
    outside = {
        name: stack.model.get_submodule(name)
        for name in candidates(stack.model)
        if not name.startswith(f"{stack.path}.")
    }
    for place, index in enumerate(index for index in range(len(stack)) if index not in gone):
        old, new, block = f"{stack.path}.{index}.", f"{stack.path}.{place}.", stack.blocks[index]
        if index in work.removed:
            shipment.writer.add_empty(new, block)
            remark = f"it stays in the file as an empty block, which saves bytes but little time, since {cause}"
            note_fallback(stack.model, old[:-1], remark, method="shrink")
            continue
        outcome = read_outcome(results, index, work.within(old), stack.dtype) if results else Outcome()
        layers = {name.removeprefix(old): layer for name, layer in stack.layers(index).items()}
        shipment.add(layers, block.state_dict(), outcome, old, new)
        if results:
            stack.release(index)
    shipment.add(outside, stack.outside, read_outcome(results, OUTSIDE, work, stack.dtype) if results else Outcome())
    return shipment


def from_slots(model: nn.Module, target: LanguageTarget) -> Shipment:
    """Take a model that the methods have acted on as a whole."""
    shipment, dtype = Shipment(model, target.writer(model.config)), target.stack.dtype
    repeats = model.state_dict().keys() & dict(model.named_parameters(remove_duplicate=False)).keys()
    repeats -= dict(model.named_parameters()).keys()
    state = {key: t for key, t in plain_state(model).items() if key not in repeats and not key.endswith("earlier_mask")}
    state = {key: tensor.to(dtype) if tensor.is_floating_point() else tensor for key, tensor in state.items()}
    shipment.add(compressed_layers(model), state, outcome_of(model, target.settings, dtype))
    return shipment
