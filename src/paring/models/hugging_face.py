"""Hugging Face's sequence and image classifiers, with their labels and their preprocessing."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import nn

from paring.config.schema import ModelConfig
from paring.errors import ParingError, name_some

_IMPLEMENTATION = re.compile(r"(attn|experts)_implementation")
_BUILT_IN = ("eager", "sdpa", "flex_attention", "batched_mm", "grouped_mm")
_HEADS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")


@contextmanager
def loading(settings: ModelConfig) -> Iterator[Any]:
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
        raise ParingError(f"cannot load model.name={settings.name}: {cause}") from error


@lru_cache(8)
def _stored_configuration(name: str, revision: str | None, trusted: bool, changed: float) -> Any:
    with loading(ModelConfig(name=name)) as transformers:
        return transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trusted)


def hub_options(settings: ModelConfig) -> dict[str, Any]:
    return {"trust_remote_code": settings.trust_remote_code, "revision": settings.revision}


def _refuse_fetched_kernels(values: Any, key: str = "") -> None:
    """transformers downloads and runs an attention or an expert kernel that it does not have itself."""
    inner = vars(values) if hasattr(values, "model_type") else values
    for name, value in inner.items() if isinstance(inner, Mapping) else ():
        _refuse_fetched_kernels(value, key if _IMPLEMENTATION.search(key) else str(name))
    if isinstance(values, str) and _IMPLEMENTATION.search(key) and values not in _BUILT_IN:
        raise ParingError(
            f"the model's configuration asks for the kernel {values!r}, which transformers may fetch as code. "
            "If you trust it, set model.trust_remote_code=true"
        )


def configuration(settings: ModelConfig) -> Any:
    file = Path(settings.name, "config.json")
    if file.parent.is_absolute() and not file.is_file():
        raise ParingError(f"model.name={settings.name} has no config.json; give a folder that save_pretrained wrote")
    changed = file.stat().st_mtime_ns if file.is_file() else 0
    found = copy.deepcopy(_stored_configuration(settings.name, settings.revision, settings.trust_remote_code, changed))
    if (
        any(name.endswith("ForConditionalGeneration") for name in found.architectures or ())
        and {"text_config", "vision_config"} <= vars(found).keys()
    ):
        found, dtype = found.text_config, found.dtype  # of a model that also takes images, Paring takes this part
        found.update({"architectures": None, "dtype": dtype, "is_text_part": True})
    if unknown := [key for key in settings.args or {} if not hasattr(found, key)]:
        raise ParingError(f"model.args: the configuration of {settings.name} has no {name_some(unknown)}")
    found.update(settings.args or {})
    if not settings.trust_remote_code:
        _refuse_fetched_kernels({**vars(found), **(settings.args or {})})
    return found


def modality(settings: ModelConfig) -> str:
    """What the model takes: `text`, `images` or `audio`. Some image and speech models have a vocabulary too."""
    found = configuration(settings)
    with loading(settings):
        from transformers.models.auto import modeling_auto
    heads = " ".join(found.architectures or ())
    if (
        "ForSequenceClassification" not in heads
        and found.model_type in modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    ):
        return "images"
    speech = (
        modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
    )
    return "audio" if found.model_type in speech else "text" if hasattr(found, "vocab_size") else "images"


def takes_text(settings: ModelConfig) -> bool:
    return modality(settings) == "text"


def is_multi_label(settings: ModelConfig) -> bool:
    found = configuration(settings)
    return getattr(found, "problem_type", None) == "multi_label_classification" and bool(label_names(settings))


def pad_id(settings: ModelConfig) -> int | None:
    """The token by which a decoder finds the end of each text in a batch, so the one that batches are padded with."""
    found = configuration(settings)
    if isinstance(own := getattr(found, "pad_token_id", None), int) and 0 <= own < found.vocab_size:
        return own
    options, appended = [], []
    with suppress(ParingError), loading(settings) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(settings.name, **hub_options(settings))
        options, appended = [tokenizer.pad_token_id], tokenizer("a")["input_ids"][-1:]
    ends = getattr(found, "eos_token_id", None)
    options += [*(ends if isinstance(ends, list | tuple) else [ends]), getattr(found, "bos_token_id", None)]
    # A token that ends every text would be taken for padding, and the model would read the one before it.
    usable = (token for token in (*options, *[found.vocab_size - 1] * len(appended)) if token not in appended)
    return next((token for token in usable if isinstance(token, int) and 0 <= token < found.vocab_size), None)


def padding_side(settings: ModelConfig) -> str:
    """A head that reads the last position, as XLNet's does, must find the text's own end there."""
    return "left" if getattr(configuration(settings), "summary_type", None) == "last" else "right"


def label_names(settings: ModelConfig, *heads: str) -> list[str]:
    """Of a model that comes with a trained head."""
    found = configuration(settings)
    if not is_for(settings.changed(kind="hf"), *(heads or _HEADS)):
        return []
    return [str(found.id2label[index]) for index in sorted(found.id2label)]


def most_tokens(settings: ModelConfig) -> int | None:
    return positions_in(configuration(settings))


def positions_in(found: Any) -> int | None:
    """Return how many tokens a configuration allows. RoBERTa's start after its padding's, and XLNet has no limit."""
    if (positions := int(getattr(found, "max_position_embeddings", None) or 0)) < 1:
        return None
    return positions - 2 * any(kind in found.model_type for kind in ("roberta", "mpnet", "camembert"))


def image_processor(settings: ModelConfig, *, any_head: bool = False) -> Any:
    """None for a folder that has none."""
    if not any_head and (kind := modality(settings)) != "images":
        if kind == "audio":
            refuse_generation(configuration(settings), settings.name)
        advice = "so it needs data=table" if kind == "text" else "which model=hf has no data or task for"
        raise ParingError(f"model.name={settings.name} takes {kind}, {advice}")
    if Path(settings.name).is_dir() and not any(Path(settings.name).glob("*processor_config.json")):
        return None
    with loading(settings) as transformers:
        return transformers.AutoImageProcessor.from_pretrained(settings.name, **hub_options(settings))


def is_for(settings: ModelConfig, *heads: str) -> bool:
    """Return whether this is a model of transformers whose class ends in one of these ways."""
    return settings.kind == "hf" and any(name.endswith(heads) for name in configuration(settings).architectures or ())


def build(settings: ModelConfig, classes: int, *, pretrained: bool, purpose: str | None = None) -> nn.Module:
    """Build the model with a head for `purpose`, such as ObjectDetection; by default a classifier's, if it has classes.

    It computes attention with plain operators, which every exporter and tracer follows.
    """
    found, head = configuration(settings), label_names(settings, *([f"For{purpose}"] if purpose else ()))
    if classes and found.num_labels != classes:
        found.num_labels = classes
    found.update({"use_cache": False, "return_dict": True, "output_hidden_states": False})
    found.update({key: False for key in ("use_mems_eval", "output_router_logits") if hasattr(found, key)})
    if text := takes_text(settings):
        found.pad_token_id = pad_id(settings)
    options = {"trust_remote_code": settings.trust_remote_code, "attn_implementation": "eager"}
    if any("experts" in key and isinstance(value, int) for key, value in vars(found).items()):
        options["experts_implementation"] = "batched_mm"  # the only one with neither a branch nor a kernel of its own
    with loading(settings) as transformers:
        kind = transformers.AutoModelForSequenceClassification if text else transformers.AutoModelForImageClassification
        kind = (
            getattr(transformers, f"AutoModelFor{purpose}") if purpose else kind if classes else transformers.AutoModel
        )
        if not classes and is_for(settings.changed(kind="hf"), "EncoderModel"):  # as a T5 without its decoder
            kind = transformers.AutoModelForTextEncoding
        if not pretrained:
            model: nn.Module = kind.from_config(found, **options)
            return model
        options |= hub_options(settings) | {
            "ignore_mismatched_sizes": True,
            "output_loading_info": True,
            "dtype": "float32",
        }
        loaded, report = kind.from_pretrained(settings.name, config=found, **options)
    fresh = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    body = [key for key in fresh if key.startswith(f"{loaded.base_model_prefix}.") and "pooler" not in key]
    if lacking := [key for key in fresh if classes or "pooler" not in key] if len(head) == classes else body:
        raise ParingError(f"the weights of {settings.name} lack {name_some(lacking, 4)}, or have other shapes there")
    return loaded.train()  # type: ignore[no-any-return]


def refuse_generation(found: Any, name: str) -> None:
    """Refuse a model, by its configuration, that needs both an encoder and a decoder to generate."""
    if found.is_encoder_decoder:
        raise ParingError(
            f"{name} generates with an encoder and a decoder, as Whisper and T5 do, which Paring does not "
            "support. Pass its encoder alone to paring.compress"
        )
