"""Everything that is needed only to open the files of earlier releases.

A stored file has the number of its format, of which 1 is the oldest. A manifest lists the files that Paring wrote in a
folder, and so may overwrite. The folders of earlier releases have none.

The package imports this module before all others, so most of Paring is imported inside the functions that need it.
"""

import hashlib
import importlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from filecmp import cmpfiles
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from paring.errors import ParingError
from paring.system.files import read_mapping
from paring.system.manifest import Manifest

if TYPE_CHECKING:
    from paring.config.schema import Config
    from paring.run.storage.records import Record
    from paring.run.workload import Workload

FIRST_DEFAULTS: dict[str, dict[str, Any]] = {
    "quant": {
        "weight_bits": 8,
        "placement": "tensors",
        "activation_grid": "symmetric",
        "rounding": "gptq",
        "bias_correction": False,
        "calibration": "mse",
        "smoothing": False,
        "mixed": False,
        "max_divergence": None,
    },
    "model": {"head": "new"},
}
"""The defaults that the first release had, for the keys whose defaults have changed since."""
LATER_DEFAULTS: dict[str, dict[str, Any]] = {
    "shrink": {"score": "taylor"},
    "distill": {"precision": "float"},
    "quant": {"smoothing": False, "rounding": "sequential", "mixed": False, "max_divergence": None},
    "data": {"flip": True, "start_token": False},
}
"""The former defaults of the releases after the first. Unlike the first's, their configs have a `target` key."""

_PICKLED_MODULES = {
    "callbacks.distillation": "paring",
    "callbacks.ema": "paring",
    "callbacks.normalization": "paring",
    "callbacks.pruning": "paring",
    "callbacks.quantization": "paring",
    "callbacks.sensitive": "paring",
    "callbacks.structured": "paring",
    "trees": "paring.graph.trees",
    "layers.rewiring": "paring.layers.rewired",
    "quantization": "paring.layers.quantizers",
    "quantization.quantizers": "paring.layers.quantizers.tensors",
    "quantization.blocks": "paring.layers.quantizers.groups",
    "quantization.gates": "paring.layers.quantizers.gates",
}
"""Each module that a pickled model or callback may name, and the module that has its classes now."""
_PICKLED_OPTIONS = {  # the present name of each attribute that a pickled callback may have
    "delay": "freeze_bn_delay",
    "frequency": "mini_batch_pruning_frequency",
    "initial": "initial_sparsity",
}


def _moved_class(home: str, name: str) -> Any:
    """Look up a name for one of the modules that no longer exist, in the module `home`. Only classes are offered."""
    if not name[0].isupper():
        raise AttributeError(f"{name!r} is not a class that a pickle of an earlier release names")
    return getattr(importlib.import_module(home), name)


def register_pickled_modules() -> None:
    """Let a pickle of an earlier release find its classes, in modules that no longer exist."""
    for name, home in _PICKLED_MODULES.items():
        module = sys.modules[f"paring.{name}"] = ModuleType(f"paring.{name}")
        vars(module)["__getattr__"] = partial(_moved_class, home)  # Python calls this for a name that a module lacks


def pickled_options(state: Mapping[str, Any], declared: Any, owner: str) -> Any:
    """Return the options of a callback that the first release pickled, as an instance of the class `declared`.

    That release kept them in the callback's `state`, as attributes or in dicts. `owner` is the callback's class name.
    """
    sources = [state, *(state.get(name, {}) for name in ("selection", "solver", "options"))]
    known = {_PICKLED_OPTIONS.get(key, key): value for source in sources for key, value in source.items()}
    # The two epochs were one attribute, the pair `window`, which only some callbacks had.
    known |= dict(zip(("start_epoch", "end_epoch"), state.get("window", ()), strict=False))
    # These two options were stored under other names.
    known |= {"teacher": state.get("source"), "acc_loss_threshold": state.get("threshold")}
    return declared.from_keywords(owner, {f.name: known[f.name] for f in fields(declared) if f.name in known})


def pickled_layer(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a pickled layer's state in its present form.

    An earlier release may lack the `smoothing` buffer, and may call `tied_to` by its former name, `twin`.
    """
    buffers = {**state["_buffers"], "smoothing": state["_buffers"].get("smoothing")}
    return {"tied_to" if key == "twin" else key: value for key, value in state.items()} | {"_buffers": buffers}


HOOKS_INLINE = "inline"
"""The way of tracing a block's hooks that format 1 used. A plan of that format may name the nodes inside hooks."""


def role_in_outcome(role: str) -> str:
    """Return the present name of a tensor in a compressed block's saved file, where the scales were named "steps"."""
    return "scales" if role == "steps" else role


def formats_in_plan(plan: Mapping[str, Any]) -> Any:
    """Return the title of each layer's number format. A plan of format 1 may have only each layer's bits."""
    return plan.get("formats") or {name: f"int{bits}" for name, bits in plan["layers"].items()}


def has_start_token(summary: Mapping[str, Any], path: Path) -> bool:
    """Return whether a run's windows of text began with the start token. `path` is the run's exported model.

    Before `data.start_token` existed, they did if the model was a single file, and not if it was a folder.
    """
    return bool(summary["config"]["data"].get("start_token", path.is_file()))


def add_cause_of_stop(trial: dict[str, Any]) -> None:
    """Add the key `stopped`, which says why a search's trial was stopped, to a trial of format 1 that lacks it.

    The cause is told from the other fields: it trained too slowly, scored hopelessly low, or ran out of time ("late").
    """
    if trial["status"] != "stopped" or "stopped" in trial:
        return
    if "steps" in trial:  # only a trial that stopped itself for being too slow has noted its steps
        trial["stopped"] = "slow"
    elif trial.get("reason", "").startswith("it was far below"):
        trial["stopped"] = "hopeless"
    else:
        trial["stopped"] = "late"


FORMER_DEFAULT_TASK = {"kind": "classification"}
"""The task of a file, or of a checkpoint, that names none."""


FORMER_DEFAULT_TARGET = "cpu"
"""The target of a file, or of a summary, that names none."""
FORMER_DEFAULT_FILE = "model.onnx"
"""The file of a run whose summary names none."""

_TASK_DEPENDENT_KEYS = {
    "data": ("batch_size",),
    "calibration": ("samples",),
    "optim": ("lr",),
    "quant": ("weight_quantize_type", "activation_quantize_type", "calibration"),
}
"""The keys whose defaults depend on the task. Releases that stored `task=auto` applied those in fewer cases."""


def _former_defaults(*, first: bool) -> dict[str, dict[str, Any]]:
    """Return the former defaults by config section: those of the `first` release, or else of the later ones."""
    return (LATER_DEFAULTS | FIRST_DEFAULTS) if first else LATER_DEFAULTS


def upgrade_record(record: "Record") -> None:
    """Add to a run's stored record, in place, the config keys that its release lacked.

    Each gets the value that matches how that release behaved.
    """
    from paring.config.defaults import CONF, defaults_of
    from paring.config.words import key_of

    config = dict(record.config)
    is_of_first_release = "target" not in config
    record.first_defaults |= is_of_first_release
    task = config.get("task", "auto")
    if isinstance(task, str):  # the task was a plain name before it became a section
        config["task"] = {"kind": task, "metric": None}
        record.choices = {"task": task, **record.choices}
    logger = config.get("logger", {})
    # Before `log_samples` existed, `log_model` was true by default. It stays true only if the user asked for it.
    if logger.get("log_model") and "log_samples" not in logger:
        logger["log_model"] = "logger.log_model" in map(key_of, record.overrides)
    for group, values in _former_defaults(first=is_of_first_release).items():
        section = config.get(group)
        # A section's `kind` is the method that was chosen for it, and has a file of defaults in `CONF` if it is known.
        if isinstance(section, dict) and (CONF / group / f"{section.get('kind')}.yaml").is_file():
            today = defaults_of(f"{group}/{section['kind']}")
            # Add the former default of each key that the method still has. The section's stored values win.
            config[group] = {key: value for key, value in values.items() if key in today} | section
    record.config = type(record.config)(config)  # back from a plain dict to the config's own class


def keep_former_defaults(config: "Config", stored: "Config", *, first: bool) -> None:
    """Change `config` in place back to the defaults under which the `stored` run of the same command began.

    A key changes if it has today's default and the stored run has the former one. `first` says that the run began under
    the first release.
    """
    from paring.config.defaults import defaults_of

    for group, former in _former_defaults(first=first).items():
        section = config[group]
        stored_section = stored.get(group, {})
        if section["kind"] == stored_section.get("kind") and former.keys() & stored_section.keys():
            today = defaults_of(f"{group}/{section['kind']}")
            for key, old in former.items():
                if key in today and stored_section.get(key) == old and section[key] == today[key]:
                    section[key] = old
    if stored.task.kind == "auto":  # such a run keeps its stored values for the keys whose defaults depend on the task
        for group, keys in _TASK_DEPENDENT_KEYS.items():
            config[group] |= {key: stored[group][key] for key in keys if key in config[group] and key in stored[group]}


def data_of_search(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values in a `stored` search's data section whose defaults differ between releases or searches."""
    flip = {"flip": stored["flip"]} if "flip" in stored else {}
    return {**flip, "val_from": stored.get("val_from", "train")}


def task_comparable_to(stored: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `stored` task section in the form in which to compare it with the `other` one.

    A stored `auto` takes the other's kind. It stood for whichever task the data gives, and the data is compared
    separately.
    """
    return {**stored, "kind": other["kind"]} if stored["kind"] == "auto" and "_target_" not in other else dict(stored)


def first_loader_fingerprint(settings: Mapping[str, Any], counts: Mapping[str, int], batches: Sequence[Any]) -> str:
    """Return a DataModule's fingerprint as earlier releases took it: from its settings and each split's first batch."""
    digest = hashlib.sha256(repr(({key: value for key, value in settings.items() if key != "root"}, counts)).encode())
    for batch in batches:
        digest.update(b"".join(tensor.contiguous().numpy().tobytes() for tensor in batch))
    return digest.hexdigest()[:20]


# Folders without a manifest

_REPORTS = ("report.html", "results.csv", "sensitivity.csv")
_BESIDE_THE_MODEL = {  # for each kind of data, globs of the further files that a run wrote
    "table": ("tokenizer*", "vocab*", "merges.txt", "*_tokens*.json", "chat_template.*", "*.model"),
    "text": ("model/*",),
}


def _has_begun_to_export(folder: Path) -> bool:
    """Return whether the folder has a `model.safetensors` that Paring wrote, as its metadata shows."""
    try:
        with safe_open(folder / "model.safetensors", "numpy") as weights:
            return "paring" in (weights.metadata() or {})
    except (OSError, SafetensorError):
        return False


def written_by_run(folder: Path, config: "Config") -> list[str]:
    """Return globs of the result files that a run has written so far, for a folder that has no manifest."""
    summary_file = folder / "summary.json"
    has_ended = summary_file.exists() or (folder / "trial.json").exists()
    if not has_ended and not _has_begun_to_export(folder):
        has_progress = any((folder / "checkpoints" / name).exists() for name in ("last.ckpt", "blocks"))
        # A folder with sensitivity tables and no progress in compressing is a scan's, which writes only reports.
        return list(_REPORTS) if any(folder.glob("sensitivity*.json")) and not has_progress else []
    written = ["model.safetensors", FORMER_DEFAULT_FILE, "model.packed.onnx", "history.json"]
    written += _BESIDE_THE_MODEL.get(config.data.kind, ())
    summary = read_mapping(summary_file) if summary_file.exists() else {}
    if "miou" in summary.get("dense", {}) or config.task.kind == "segmentation":
        written.append("masks.png")
    return [*written, *_REPORTS] if has_ended else written


def adopt_sweep(folder: Path) -> None:
    """List the files that a sweep of several runs has written in a manifest, if its folder has none."""
    manifest = Manifest(folder)
    if not manifest.path.exists() and (folder / "multirun.yaml").exists() and any(folder.glob("*/run.json")):
        manifest.adopt(("multirun.yaml", *_REPORTS))


def adopt_search(folder: Path, search: Mapping[str, Any]) -> None:
    """List the reports of a search in a manifest, if its folder has none."""
    manifest = Manifest(folder)
    if not manifest.path.exists() and search["test_scorings"]:  # the reports are written once a winner has been scored
        manifest.adopt(_REPORTS)


def adopt_best(best: Path, trials: Sequence[Path]) -> None:
    """List the files in a search's `best/` that are copies of a trial's in a manifest, if that folder has none."""
    from paring.run.storage.folder import RunFolder

    if Manifest(best).path.exists() or not best.exists():
        return
    names = [path.name for path in best.iterdir()]
    # The first list that `cmpfiles` returns has the files that are equal in both folders.
    copies = {name for trial in trials for name in cmpfiles(best, trial, names, shallow=False)[0]}
    RunFolder(best).manifest().adopt(sorted(copies))


# Folders of `paring.compress` that identify the model by a digest of its code, which cannot be computed any more


def model_code_digest_in(folder: Path) -> str | None:
    """Return the digest of the model's code, if the folder's records identify the model by one."""
    for file in (folder / "search.json", folder / "steps" / "1" / "run.json", folder / "run.json"):
        if file.is_file():
            stored = read_mapping(file)
            # A search's file has the record under a key, while a run's file is the record itself.
            digests: dict[str, str] = stored.get("record", stored).get("files", {})
            return digests.get("model")
    return None


def _agrees_with_model(path: Path, workload: "Workload") -> bool:
    """Return whether `path` holds either a run of the `workload`'s model, or no run at all.

    A finished language model must give the dense answers that the run has stored. Any other model must have the stored
    dense weights. If the run has finished, the model must also compute what the exported file does, once the stored
    compression is applied to it. That last check is skipped for a detector whose file holds its NMS.
    """
    from paring.graph.axes import of_size
    from paring.layers.checkpoints import packed, read_checkpoint
    from paring.models.generation import greedy_answers
    from paring.models.hugging_face import positions_in
    from paring.plugins.registry import TARGETS
    from paring.run.storage.folder import RunFolder
    from paring.run.stored import compressed_model
    from paring.targets.agreement import export_error
    from paring.targets.backend import backend_of

    folder = RunFolder(path)
    build = workload.build
    data: Any = workload.data
    summary = read_mapping(folder.summary) if folder.summary.exists() else {}
    if summary and workload.handler.task.by_blocks:  # a finished run of a language model
        model = build(pretrained=True)
        answers = greedy_answers(model, data.tokenizer, positions_in(model.config))
        return bool(answers) and answers == {entry["prompt"]: entry["dense"] for entry in summary.get("answers", ())}
    if not folder.checkpoint.exists():
        return not summary  # a finished run that has lost its checkpoint cannot be compared, and so is refused
    checkpoint = read_checkpoint(folder.checkpoint)
    ours = packed(build(pretrained=True).float())["state"]  # the state dict, as a checkpoint stores it
    stored = checkpoint["paring"]["dense"]["state"]
    if ours.keys() != stored.keys() or not all(ours[key].equal(stored[key]) for key in ours):
        return False
    if not summary or "suppression" in checkpoint["paring"]["input"].get("task", {}):
        return True  # the run has not finished, or its file holds a detector's non-maximum suppression (NMS)
    model = compressed_model(build, checkpoint).eval()
    target = TARGETS[summary["file"]["target"]]
    file = backend_of(target).open_graph(path / target.file_name)
    # `typical` is a batch of inputs. Some files take only one sample at a time.
    sample = of_size(model, data.typical, 1) if file.one_at_a_time else data.typical
    # `rounding_error` is the most that rounding explains. A `products_only` target computes in half precision.
    error, rounding_error = export_error(model, file, [sample], half=target.products_only)
    return error <= rounding_error


def require_same_model(folder: Path, workload: "Workload") -> None:
    """Refuse to continue with another model in a folder that identifies its model by a digest of its code."""
    # The run may be in the folder itself, or be a search's winner, the first of several steps, or a search's baseline.
    for name in ("", "best", "steps/1", "trials/dense"):
        if not _agrees_with_model(folder / name, workload):
            raise ParingError(
                f"{folder} holds a run of a model that computes otherwise, or one that can no longer be "
                "compared with this model. It will not be overwritten; choose another `out`"
            )
