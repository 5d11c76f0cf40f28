"""Starting a run: loading, checking and describing its data, and finding the model to compress.

That model is either the dense baseline, which is the uncompressed model that results are compared with, or the result
of the finished run that the config's `start` names. A `section` is Paring's own part of a checkpoint, under "paring".
A model's recipe records how it has been compressed.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from paring.config.schema import Config
from paring.data.batches import Data
from paring.errors import HopelessError, ParingError, name_some, warn
from paring.graph.states import assign_state
from paring.layers.adoption import make_compressible
from paring.layers.checkpoints import Checkpoint, InputRecord, PackedModel, ParingSection, packed
from paring.layers.compressed import masked_layers
from paring.layers.masks import install_masks, keep_zeros, set_mask
from paring.layers.plain import plain_state
from paring.layers.recipe import recipe_of
from paring.reports.terminal import Bars, say
from paring.run.baseline import dense_baseline
from paring.run.context import RunContext, backend_for
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record, differences
from paring.run.stored import compressed_model, model_config, read_stored, stored_dense_model, with_cuts
from paring.run.workload import Source

_SHOWN_CLASSES = 12  # the most classes that the line about the data names


def require_same_input(origin: str, recorded: InputRecord, data: Data) -> None:
    """Refuse an earlier run whose `recorded` classes or preprocessing differ from those of `data`.

    `origin` is the override that names that run, such as "start=RUN", for the message.
    """
    if (recorded["classes"], recorded["preprocessing"]) != (data.classes, data.preprocessing):
        raise ParingError(f"{origin} was trained on other classes, or with other preprocessing")


def _is_same_data(section: ParingSection, data: Data) -> bool:
    """Return whether `data` is the data with which the run in `section` started."""
    return data.is_as_recorded(section["input"]["fingerprint"], section["run"]["config"]["data"])


def _require_usable_start(config: Config, data: Data, section: ParingSection) -> None:
    """Refuse a `start` that is unfinished, or of another model or input. Warn if it had other data."""
    origin = f"start={config.start}"
    if "run" not in section or not section.get("finished"):
        raise ParingError(f"{origin} is not a finished run. Resume it first, or give its weights as weights=")
    earlier = model_config(section["run"]["config"])  # the earlier run's config, reduced to what builds its model
    # Each line names a config key that differs. Only the model's keys matter, and `model.head` may differ.
    changed = [
        line for line in differences(earlier, config, ignored=("model.head",)) if line.lstrip().startswith("model")
    ]
    if changed and config.model.kind != "given":  # a "given" model is an object passed in Python
        raise ParingError(f"{origin} is a run of another model:\n" + "\n".join(changed))
    require_same_input(origin, section["input"], data)
    if not _is_same_data(section, data):
        warn(f"{origin} had other data, splits or augmentation; if it trained on this test split, scores read too high")


def _model_of_earlier_run(run: RunContext, checkpoint: Checkpoint) -> nn.Module:
    """Return a model with the weights that an earlier run shipped, and with that run's masks and removed channels.

    Its folded norms and its quantization grids are not carried over, since this run's methods make them again.
    """
    config = run.config
    earlier = compressed_model(run.build, checkpoint)
    recipe = recipe_of(earlier)
    masks = masked_layers(earlier)
    model = with_cuts(run.build(pretrained=False).float(), recipe.get("channels", []))
    assign_state(model, plain_state(earlier))
    layers = make_compressible(model, next(run.data.evaluation("val"))[0])  # traced on one batch's inputs
    # Rounding makes zeros too, so masks must not be guessed from the zeros. The earlier run's masks are used instead.
    keep_zeros(model, keep=False)
    if config.keep_zeros and masks:
        # First give each layer a mask of its earlier pattern, and then copy the earlier mask's values into it.
        entries = recipe["masks"]
        install_masks(model, {name: {"pattern": entries[name]["pattern"], "straight_through": False} for name in masks})
        for name, layer in masks.items():
            assert layer.mask is not None
            set_mask(layers[name], layer.mask)
    if "quant" in recipe and config.quant.kind == "none":
        warn(f"start={config.start} is quantized, but with quant=none the result is float")
    return model


def _checkpoint_to_start_from(run: RunContext) -> Checkpoint:
    checkpoint = read_stored(Path(str(run.config.start)))
    _require_usable_start(run.config, run.data, checkpoint["paring"])
    return checkpoint


def starting_point(
    run: RunContext, before_training: Callable[[nn.Module], None] = lambda model: None
) -> tuple[nn.Module, PackedModel]:
    """Return the model to compress, and the stored form of the dense baseline that it is compared with.

    If the baseline must be trained, `before_training` is first called with the untrained model.
    """
    if run.config.start is None:
        model = dense_baseline(run, before_training)
        return model, packed(model)
    checkpoint = _checkpoint_to_start_from(run)
    return _model_of_earlier_run(run, checkpoint), checkpoint["paring"]["dense"]


def open_run(
    record: Record, folder: RunFolder, bars: Bars, source: Source, section: ParingSection | None = None
) -> RunContext:
    """Load a run's data and task, and return its context.

    `source` is the function that loads them, and `bars` shows its progress. `section` is Paring's part of the
    checkpoint, if the run has started. The data must then be the `input` that it records.
    """
    section = section or {}
    workload = source(record.config, bars, section.get("input"))
    if "input" in section:
        require_data_of(section, workload.data)
    backend = backend_for(record.config, workload.handler.answer)
    run = RunContext(**vars(workload), record=record, folder=folder, bars=bars, backend=backend)

    def dense() -> nn.Module:
        """Load the dense baseline. Only a task that completes its data with that model's outputs calls this."""
        if section.get("dense"):
            stored_dense = section["dense"]
        elif run.config.start is not None:
            stored_dense = _checkpoint_to_start_from(run)["paring"]["dense"]
        else:
            stored_dense = packed(dense_baseline(run))
        return stored_dense_model(run.build, stored_dense).to(run.device)

    return replace(run, data=run.handler.complete(run.task_settings, run.data, dense, run.build))


def _class_counts(data: Data) -> str:
    """Describe the classes with their numbers of samples in each split, as in "2 classes: cat (80/10/10), ...".

    If there are many classes, those without samples are left out.
    """
    total = len(data.classes)
    shown = [
        f"{name} ({'/'.join(map(str, counts))})"
        for name, *counts in zip(data.classes, *data.class_counts.values(), strict=True)
        if any(counts) or total <= _SHOWN_CLASSES
    ]
    how_many_of = "" if len(shown) == total else f"{len(shown):,} of "
    return f"{how_many_of}{total:,} classes: {name_some(shown, _SHOWN_CLASSES)}"


def show_data(run: RunContext) -> None:
    """Say what was read, so that a misread folder shows at once."""
    data = run.data
    sizes = (
        f"{data.size(split):,} {split}{' without labels' if split in data.unlabelled else ''}"
        for split in data.class_counts  # this has an entry for every split, even in data without classes
    )
    line = f"Data: {', '.join(sizes)}"
    if run.imitates:
        title = run.scorer().metric.title
        line += f". The dense model's outputs are the truth, and the score is the {title} (see task.metric)"
    else:
        line += run.handler.purpose(data)  # such as ", for regression"
        if data.has_classes:
            line += f", in {_class_counts(data)}"
    say(line)
    for note in data.notes:
        warn(note)


def require_data_of(section: ParingSection, data: Data) -> None:
    """Refuse data other than that with which the run in `section` started."""
    if not _is_same_data(section, data):
        raise HopelessError("the images, labels or splits have changed since this run started; start a new one")
