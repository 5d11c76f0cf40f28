"""From a config to the data."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from paring.calibration.scans.tables import weights_hash
from paring.config.schema import Config
from paring.data.batches import Data, ImageData
from paring.data.feeding import reading_threads
from paring.data.images.builtin import FASHION_MINI, read_builtin
from paring.data.images.decoding import decode
from paring.data.images.folder_images import read_folder
from paring.data.images.folders import images_in
from paring.data.images.preprocessing import Preprocessing
from paring.data.loaders import LoaderData
from paring.data.pairs.image_pairs import PairData
from paring.data.pairs.pair_folders import has_masks, list_pairs
from paring.data.splits import shares_in
from paring.data.tables.labels import (
    are_measurements,
    found_classes,
    indices_in,
    label_key,
    numbers_of,
    require_no_heading,
    require_plain_classes,
)
from paring.data.tables.text_rows import Rows, read_rows
from paring.data.tables.texts import TextData
from paring.data.tables.tokens import load_tokenizer
from paring.errors import ParingError, ParingWarning, name_some
from paring.models import hugging_face
from paring.models.builders import expected_input, is_segmenter
from paring.models.image_processors import preprocessing_of, require_same_as
from paring.models.language_models import load_language_model, window_length
from paring.records.metrics import Metric
from paring.reports.terminal import say
from paring.run.storage.cache import cache_key, trim_cache
from paring.run.training.trainer import main_device
from paring.system.files import write_bytes
from paring.system.progress import Progress
from paring.system.user_code import call_target, instantiate
from paring.tasks import METRICS, imitates
from paring.tasks.causal_lm.generation import sampled_windows
from paring.tasks.causal_lm.text_windows import TextWindows, read_texts, text_windows, windows_in
from paring.tasks.choice import source_for
from paring.tasks.detection.annotations import has_boxes
from paring.tasks.encoding import encoder_for
from paring.tasks.heads import keeps_head, own_classes, own_labels


def _real_image(settings: Mapping[str, Any]) -> Image.Image:
    """The first one of the folder that can be read, or else one of the shipped photographs."""
    for path in images_in(settings["root"])[:10] if settings["kind"] == "folder" else ():
        with suppress(Exception):  # the folder's own check names it
            return decode(path)
    with np.load(FASHION_MINI) as stored:
        return Image.fromarray(stored["test_images"][0])


def _preprocessing(config: Config, started: Mapping[str, Any] | None) -> Preprocessing:
    """A run that has started goes on with what it began with."""
    settings = config["data"]
    if started is not None and "center_crop" in started["preprocessing"]:
        own = Preprocessing.described(started["preprocessing"])
        return replace(own, bit_depth=own.bit_depth or 16) if settings["kind"] == "folder" else own
    if config["model"]["kind"] == "hf":
        wanted, processor = preprocessing_of(config["model"])
        if processor is not None:
            require_same_as(processor, wanted, _real_image(settings))
        elif config["model"]["pretrained"] and not (settings["mean"] and settings["std"]):
            raise ParingError(
                f"{config['model']['name']} has no image processor to say how its images are scaled. Save one there, "
                "or set data.mean and data.std"
            )
    else:
        wanted = Preprocessing(**expected_input(config["model"]))
    wanted = replace(wanted, bit_depth=settings.get("bit_depth"))
    if settings["image_size"] is not None:
        wanted = replace(wanted, size=(settings["image_size"],) * 2)
    if settings["channels"] not in (None, wanted.channels):
        wanted = replace(wanted, channels=settings["channels"], mean=None, std=None, bgr=False)
    return replace(wanted, **{key: tuple(settings[key]) for key in ("mean", "std") if settings[key]})  # type: ignore[arg-type]


def _is_pretrained(config: Config) -> bool:
    return bool(config["model"].get("pretrained")) and config["weights"] is None


def _is_paired(config: Config) -> bool:
    """Whether the data is a folder of images beside their masks or targets."""
    if config["data"]["kind"] != "folder" or (kind := config["task"]["kind"]) in ("classification", "fidelity"):
        return False
    return (
        kind in ("segmentation", "regression")
        or is_segmenter(config["model"])
        or has_masks(Path(config["data"]["root"]))
    )


def _paired_images(config: Config, wanted: Preprocessing, bars: Progress) -> Data:
    settings = config["data"]
    if settings["transforms"] or settings["skip_unreadable"]:
        raise ParingError("data.transforms and data.skip_unreadable are not for images with masks or targets")
    options = {key: settings[key] for key in ("classes", "ignore", "memory_mb", "batch_size", "pad", "flip", "workers")}
    masks, pairs = config["task"]["kind"] != "regression", list_pairs(Path(settings["root"]))
    return PairData(pairs, wanted, masks=masks, shares=shares_in(settings), progress=bars, **options)


def _images(config: Config, bars: Progress, started: Mapping[str, Any] | None) -> Data:
    settings, wanted = config["data"], _preprocessing(config, started)
    if settings["kind"] == "folder" and config["task"]["kind"] == "auto" and has_boxes(Path(settings["root"])):
        raise ParingError(
            f"{settings['root']} holds boxes, so it needs a detector, such as model=torchvision "
            "model.name=ssdlite320_mobilenet_v3_large; for your own, see task=detection, or set task=classification"
        )
    if _is_paired(config):
        return _paired_images(config, wanted, bars)
    root = Path(settings.get("root", "."))
    if settings["kind"] == "folder":
        options = {key: settings[key] for key in ("memory_mb", "skip_unreadable", "classes")}
        options["workers"] = reading_threads(settings["workers"])
        cache = Path(config["cache_dir"])

        def known(folders: Sequence[str]) -> list[str] | None:
            if started is None:
                needs_none = not folders and (config["model"]["kind"] in ("custom", "hf") or _is_pretrained(config))
                return own_classes(config, folders) or ([] if needs_none else None)
            return started["classes"] if set(folders) <= set(started.get("classes") or ()) else None

        options["labelled"] = config["task"]["kind"] != "fidelity" or not _is_pretrained(config)
        collection = read_folder(root, wanted, cache=cache, progress=bars, own=[cache], known=known, **options)
    else:
        options = {"download": settings.get("download", False), "memory_mb": settings["memory_mb"]}
        collection = read_builtin(settings["kind"], root, wanted, **options)
    if any(value > 1 for value in settings["mean"] or ()) or any(value > 10 for value in settings["std"] or ()):
        collection.notes.append("data.mean and data.std apply to pixels from 0 to 1, but look made for 0 to 255.")
    collection.complete_splits(**shares_in(settings))
    specs = settings["transforms"] or []
    transforms = instantiate(list(specs.values()) if isinstance(specs, dict) else specs, "data.transforms")
    if not all(map(callable, transforms)):
        raise ParingError("each of data.transforms needs a _target_ that gives a transform")
    options = {key: settings[key] for key in ("batch_size", "pad", "flip", "workers")}
    return ImageData(collection, transforms=transforms, **options)


def _classes(config: Config, rows: Rows) -> list[str]:
    """The listed ones; or the model's own, where the labels name them or number all of them; or those found."""
    found, own = found_classes(rows.labels), own_labels(config)
    if (listed := config["data"]["classes"]) is not None:
        if len(listed) != len(own):
            require_no_heading(listed, set(rows.labels), config["data"]["label"])
        return list(listed)
    keys = [*map(label_key, found)]
    if set(keys) <= set(map(label_key, own)) or keys == list(map(str, range(len(own)))):
        return own
    require_plain_classes(set(rows.labels))
    trained = {label_key(rows.labels[index]) for index in rows.splits["train"]}
    if unseen := [name for name in found if label_key(name) not in trained]:
        raise ParingError(
            f"the labels {name_some(unseen)} occur in no training row, whose labels are {name_some(sorted(trained))}; "
            "correct them, or list every class in data.classes"
        )
    if len(found) < 2:
        raise ParingError(f"the column {config['data']['label']} has one class only: {found[0]}")
    return found


def _texts(config: Config, started: Mapping[str, Any] | None) -> Data:
    settings, kind = config["data"], config["task"]["kind"]
    if isinstance(settings["label"], list):
        raise ParingError("several columns in data.label are for task=multilabel")
    rows = read_rows(Path(settings["root"]), settings["text"], None if kind == "fidelity" else settings["label"])
    options = {"batch_size": settings["batch_size"], **shares_in(settings)}
    if not rows.labels:
        classes = (started or {}).get("classes") or settings["classes"] or own_labels(config)
        return TextData(rows, None, classes, encoder_for(config, rows), **options)
    if kind == "auto" and (metric := config["task"].get("metric")) is not None:
        kind = "regression" if metric in ("rmse", "mae") else "classification"
    decimal, began = "point" if rows.typed else settings["decimal"], (started or {}).get("classes")
    if kind in ("auto", "custom") and settings["classes"] is None:
        own = own_labels(config)
        named = len(own) > 1 and indices_in(own, rows.labels) is not None
        measured = len(began) == 1 if began else len(own) == 1 or (not named and are_measurements(rows.labels, decimal))
        kind = "regression" if measured else kind
    if kind == "regression":
        classes, targets = [settings["label"]], torch.tensor(numbers_of(rows.labels, settings["label"], decimal))
    elif (indices := indices_in(classes := began or _classes(config, rows), rows.labels)) is None:
        strange = [name for name in found_classes(rows.labels) if label_key(name) not in map(label_key, classes)]
        raise ParingError(f"data.classes lacks {name_some(strange)}; labels name the classes, or count them from 0")
    else:
        targets = torch.tensor([indices[label] for label in rows.labels])
    return TextData(rows, targets, classes, encoder_for(config, rows), **options)


def _own_text(config: Config, tokenizer: Any, length: int, given: Collection[str], bars: Progress) -> dict[str, Tensor]:
    """Return windows that the model writes itself, for the splits that are not `given`. They are kept in the cache."""
    settings = config["data"]
    counts = {"test": settings["test_windows"] or 8, "val": settings["val_windows"] or 8}
    counts = {"train": config["calibration"]["samples"], **{s: count for s, count in counts.items() if s not in given}}
    model = load_language_model(config["model"])
    path = Path(config["cache_dir"], f"dense-text-{cache_key(weights_hash(model), counts, length)}.safetensors")
    if (start := next((t for t in (tokenizer.bos_token_id, tokenizer.eos_token_id) if t is not None), None)) is None:
        raise ParingError("the model cannot write its own text, since it has no start or end token; give data.train")
    if not path.exists():
        model.to(main_device(config["trainer"]), None if torch.cuda.is_available() else torch.float32).eval()
        parts = sampled_windows(model, start, sum(counts.values()), length, bars).split(list(counts.values()))
        write_bytes(
            path, safetensors.torch.save({split: part.clone() for split, part in zip(counts, parts, strict=True)})
        )
    return safetensors.torch.load(path.read_bytes())


def _windows(config: Config, bars: Progress) -> Data:
    model = config["model"]
    hugging_face.refuse_generation(hugging_face.configuration(model), model["name"])
    if not hugging_face.takes_text(model):
        raise ParingError(f"data=text needs a language model, which model.name={model['name']} is not")
    length = window_length(hugging_face.most_tokens(model), config["data"]["sequence_length"])
    tokenizer = load_tokenizer(model["name"], **hugging_face.hub_options(model), pads=False)
    if len(tokenizer) > (known := hugging_face.configuration(model).vocab_size):
        raise ParingError(f"the tokenizer has {len(tokenizer):,} tokens, but the model only {known:,}")
    settings = config["data"]
    texts = {
        split: read_texts(Path(settings[split]), tokenizer) for split in ("train", "val", "test") if settings[split]
    }
    if "train" in texts:
        return text_windows(texts, settings, tokenizer, length)
    given = windows_in(texts, settings, tokenizer, length)
    data = TextWindows(given | _own_text(config, tokenizer, length, given, bars), settings, tokenizer, chats=True)
    data.notes += [] if "test" in given else ["The scores are on text that the model wrote itself; see data.test."]
    return data


def _as_binary(config: Config, data: Data) -> None:
    """Make data of two classes that of a model with one output, which says yes to the second."""
    if len(data.classes) != 2:
        raise ParingError(f"task=binary needs two classes, but the data has {name_some(data.classes)}")
    metric = {"metric": "iou"} if data.task["kind"] == "segmentation" else {}
    data.task = {**data.task, "kind": "binary", **metric}
    data.model_is_trained = len(own_labels(config)) == 1


def load_data(config: Config, bars: Progress, started: Mapping[str, Any] | None = None) -> Data:
    """`started` is the checkpoint's record of the input, for a run that goes on with the crop that it began with."""
    settings, kind = config["data"], config["task"]["kind"]
    if (source := source_for(config)) is not None:
        trim_cache(Path(config["cache_dir"]), config["cache_mb"])
        return cast(Data, source.load_data(config, bars, started))
    if settings["kind"] == "custom":
        given = {key: value for key, value in settings.items() if key not in ("kind", "_target_")}
        data: Data = LoaderData(call_target(settings["_target_"], "data._target_", given, {}), progress=bars, task=kind)
    elif settings["kind"] == "text":
        data = _windows(config, bars)
    else:
        data = _texts(config, started) if settings["kind"] == "table" else _images(config, bars, started)
    if len(data.unlabelled) == 3:
        data.task = {"kind": "fidelity"}
    elif kind == "fidelity" and _is_pretrained(config):  # the model keeps its own head, whatever the labels say
        data.classes = own_labels(config)
    if kind == "binary" and data.task["kind"] in ("classification", "segmentation"):
        _as_binary(config, data)
    if kind not in ("auto", "custom", "fidelity", data.task["kind"]) or (kind, data.task["kind"]) == (
        "custom",
        "fidelity",
    ):
        if data.task["kind"] == "fidelity":
            raise ParingError(f"task={kind} needs labels, but the data has none; leave `task` out")
        raise ParingError(f"task={kind} does not go with data={settings['kind']}, which is for {data.task['kind']}")
    model = config["model"]
    if model["kind"] == "hf" and data.task["kind"] == "classification" and hugging_face.is_multi_label(model):
        data.task = {**data.task, "multi_label": True} if keeps_head(config, data.classes) else data.task
    trim_cache(Path(config["cache_dir"]), config["cache_mb"])
    return data


def show_data(data: Data) -> None:
    """Say what was read, so that a misread folder shows at once."""
    counts, kind = data.class_counts, data.task["kind"]
    totals = ", ".join(f"{data.size(name):,} {name}{' without labels' * (name in data.unlabelled)}" for name in counts)
    if kind == "causal_lm":
        totals += f" windows of {data.preprocessing['sequence_length']:,} tokens"
    elif imitates(data.task):
        title = Metric(data.task.get("metric") or METRICS[kind][0], higher_is_better=True).title
        totals += f". The dense model's outputs are the truth, and the score is the {title} (see task.metric)"
    elif kind != "classification":
        totals += f", for {'a custom task' if kind == 'custom' else kind}"
    if not imitates(data.task) and data.has_classes:
        by_class = dict(zip(data.classes, zip(*counts.values(), strict=True), strict=True))
        each = [f"{name} ({'/'.join(map(str, n))})" for name, n in by_class.items() if any(n) or len(by_class) <= 12]
        share = "" if len(each) == len(by_class) else f"{len(each):,} of "
        totals += f", in {share}{len(data.classes):,} classes: {name_some(each, 12)}"
    say(f"Data: {totals}")
    for note in data.notes:
        warnings.warn(note, ParingWarning, stacklevel=1)
