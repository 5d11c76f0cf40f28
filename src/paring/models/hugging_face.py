"""Hugging Face's sequence and image classifiers, with their labels and their preprocessing."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image
from torch import nn

from paring.errors import ParingError, ParingWarning, name_some

Settings = Mapping[str, Any]
_HEADS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")


@contextmanager
def loading(settings: Settings) -> Iterator[Any]:
    try:
        import transformers
    except ImportError as error:
        raise ParingError("model=hf needs the hf extra: pip install '.[hf]' in Paring's folder") from error
    transformers.utils.logging.disable_progress_bar()
    try:
        yield transformers
    except ParingError:
        raise
    except Exception as error:  # the hub, the files and each architecture have errors of their own
        cause = str(error).strip()[:400]
        if "trust_remote_code" in str(error):
            cause = "it brings code of its own. If you have read that and trust it, set model.trust_remote_code=true"
        raise ParingError(f"cannot load model.name={settings['name']}: {cause}") from error


@lru_cache(8)
def _stored_configuration(name: str, trusted: bool, changed: float) -> Any:
    with loading({"name": name}) as transformers:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trusted)


def configuration(settings: Settings) -> Any:
    file = Path(settings["name"], "config.json")
    if file.parent.is_absolute() and not file.is_file():
        raise ParingError(f"model.name={settings['name']} has no config.json; give a folder that save_pretrained wrote")
    changed = file.stat().st_mtime_ns if file.is_file() else 0
    found = copy.deepcopy(_stored_configuration(settings["name"], settings["trust_remote_code"], changed))
    if unknown := [key for key in settings["args"] or {} if not hasattr(found, key)]:
        raise ParingError(f"model.args: the configuration of {settings['name']} has no {name_some(unknown)}")
    found.update(settings["args"] or {})
    return found


def takes_text(settings: Settings) -> bool:
    return hasattr(configuration(settings), "vocab_size")


def label_names(settings: Settings) -> list[str]:
    """Of a model that comes with a trained head."""
    found = configuration(settings)
    if not any(name.endswith(_HEADS) for name in found.architectures or ()):
        return []
    return [str(found.id2label[index]) for index in sorted(found.id2label)]


def most_tokens(settings: Settings) -> int | None:
    """RoBERTa's positions start after its padding's."""
    found = configuration(settings)
    positions = getattr(found, "max_position_embeddings", None)
    return positions and positions - 2 * any(kind in found.model_type for kind in ("roberta", "mpnet", "camembert"))


def image_input(settings: Settings) -> dict[str, Any]:
    """The image processor, as the arguments of `Preprocessing`."""
    if takes_text(settings):
        raise ParingError(f"model.name={settings['name']} takes text, so it needs data=table")
    if Path(settings["name"]).is_dir() and not any(Path(settings["name"]).glob("*processor_config.json")):
        message = f"{settings['name']} has no image processor, so ImageNet's mean and std are used; see data.mean"
        warnings.warn(message, ParingWarning, stacklevel=1)
        side = getattr(configuration(settings), "image_size", None)
        return {"size": (side, side) if isinstance(side, int) else side and tuple(side)}
    with loading(settings) as transformers:
        options = {"trust_remote_code": settings["trust_remote_code"]}
        steps = transformers.AutoImageProcessor.from_pretrained(settings["name"], **options).to_dict()
    size, crop = dict(steps["size"]), dict(steps.get("crop_size") or {}) if steps.get("do_center_crop") else {}
    side, mode = size.get("shortest_edge") or size["height"], "center" if size.get("shortest_edge") else "squash"
    final = (crop["height"], crop["width"]) if crop else (side, size.get("width") or side)
    share = min(final[0] / side, 1.0)
    if steps.get("crop_pct") and not crop:  # as ConvNeXt and ResNet have it
        share, mode = (steps["crop_pct"], "center") if side < 384 else (1.0, "squash")
    channels = getattr(configuration(settings), "num_channels", 3)
    unit = 255 * (steps["rescale_factor"] if steps.get("do_rescale") else 1)
    given = (steps["image_mean"], steps["image_std"]) if steps.get("do_normalize") else (0.0, 1.0)
    mean, std = (
        tuple(round(value / unit, 9) for value in (part if isinstance(part, list | tuple) else [part] * channels))
        for part in given
    )
    cropping = {"size": final, "crop_share": share, "crop_mode": mode}
    method = Image.Resampling(int(steps.get("resample", 2))).name.lower()
    return {**cropping, "interpolation": method, "channels": channels, "mean": mean, "std": std}


def build(settings: Settings, classes: int, *, pretrained: bool) -> nn.Module:
    """It gives logits alone, and computes attention with plain operators, which every exporter and tracer follows."""
    found, head = configuration(settings), label_names(settings)
    if found.num_labels != classes:
        found.num_labels = classes
    found.update({"use_cache": False, "return_dict": True, "output_hidden_states": False})
    if (text := takes_text(settings)) and getattr(found, "pad_token_id", None) is None:
        found.pad_token_id = getattr(found, "eos_token_id", None)
    options = {"trust_remote_code": settings["trust_remote_code"], "attn_implementation": "eager"}
    with loading(settings) as transformers:
        kind = transformers.AutoModelForSequenceClassification if text else transformers.AutoModelForImageClassification
        if not pretrained:
            model: nn.Module = kind.from_config(found, **options)
            return model
        options |= {"ignore_mismatched_sizes": True, "output_loading_info": True, "dtype": "float32"}
        loaded, report = kind.from_pretrained(settings["name"], config=found, **options)
    fresh = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    body = [key for key in fresh if key.startswith(f"{loaded.base_model_prefix}.") and "pooler" not in key]
    if lacking := fresh if len(head) == classes else body:
        raise ParingError(f"the weights of {settings['name']} lack {name_some(lacking, 4)}, or have other shapes there")
    return loaded.train()  # type: ignore[no-any-return]
