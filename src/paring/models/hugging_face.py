"""Building a model of Hugging Face's transformers for any task, and reading its labels and its preprocessing.

In this file, `settings` is the `model` section of Paring's config. A "configuration", or `config`, is transformers' own
description of the model, from its `config.json`.
"""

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
from paring.plugins.values import listed
from paring.system.files import PlainData

_KERNEL_SETTING = re.compile(r"(attn|experts)_implementation")
_BUILT_IN_KERNELS = ("eager", "sdpa", "flex_attention", "batched_mm", "grouped_mm")  # which need no download
_CLASSIFIER_HEADS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")


@contextmanager
def loading(settings: ModelConfig) -> Iterator[Any]:
    """Import and yield transformers, and turn whatever fails inside the block into an error about this model.

    Inside the block, neither transformers nor the hub draws progress bars.
    """
    try:
        import transformers
        from huggingface_hub.utils.tqdm import disable_progress_bars
    except ImportError as error:
        raise ParingError("model=hf needs the hf extra: pip install '.[hf]' in Paring's folder") from error
    logging = transformers.utils.logging
    callers_hook = logging.set_tqdm_hook(lambda _, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
    try:
        with disable_progress_bars():
            yield transformers
    except ParingError:
        raise
    except Exception as error:  # the hub, the files and each architecture have errors of their own
        cause = str(error).strip()[:400]
        if "trust_remote_code" in str(error):
            cause = "it brings code of its own. If you have read that and trust it, set model.trust_remote_code=true"
        raise ParingError(f"cannot load model.name={settings.name}: {cause}") from error
    finally:
        logging.set_tqdm_hook(callers_hook)


@lru_cache(8)
def _stored_configuration(name: str, modified_at: float, **options: Any) -> Any:
    """Read a model's configuration, with the `options` that `hub_options` gives.

    `modified_at` is the time at which its file was modified. It serves only as a key of the cache, so that an edited
    file is read again.
    """
    with loading(ModelConfig(name=name)) as transformers:
        return transformers.AutoConfig.from_pretrained(name, **options)


def hub_options(settings: ModelConfig) -> PlainData:
    """Return the keywords that every `from_pretrained` for this model takes."""
    return {"trust_remote_code": settings.trust_remote_code, "revision": settings.revision}


def _refuse_fetched_kernels(values: Any, key: str = "") -> None:
    """Refuse a configuration that names an attention or an expert kernel which transformers would download.

    This calls itself for nested dicts and configurations. `key` is the name under which `values` is stored.
    """
    inner = vars(values) if hasattr(values, "model_type") else values  # only a configuration has a `model_type`
    names_kernel = _KERNEL_SETTING.search(key)
    if isinstance(inner, Mapping):
        for name, value in inner.items():
            # A kernel's setting may itself be a dict. Each of its values then names a kernel, so it keeps that key.
            _refuse_fetched_kernels(value, key if names_kernel else str(name))
    elif names_kernel and isinstance(values, str) and values not in _BUILT_IN_KERNELS:
        raise ParingError(
            f"the model's configuration asks for the kernel {values!r}, which transformers may fetch as code. "
            "If you trust it, set model.trust_remote_code=true"
        )


def configuration(settings: ModelConfig) -> Any:
    """Return a copy of the model's configuration, with `model.args` applied.

    For a model that generates from both text and images, it is the configuration of the text part alone.
    """
    file = Path(settings.name, "config.json")
    if file.parent.is_absolute() and not file.is_file():
        raise ParingError(f"model.name={settings.name} has no config.json; give a folder that save_pretrained wrote")
    modified_at = file.stat().st_mtime_ns if file.is_file() else 0  # a model on the hub has no local file
    config = copy.deepcopy(_stored_configuration(settings.name, modified_at, **hub_options(settings)))
    generates = any(name.endswith("ForConditionalGeneration") for name in config.architectures or ())
    if generates and vars(config).keys() >= {"text_config", "vision_config"}:  # it has both parts
        # "is_text_part" is Paring's own mark, which tells the loader to take only the language model's weights.
        config.text_config.update({"architectures": None, "dtype": config.dtype, "is_text_part": True})
        config = config.text_config
    changes = settings.args or {}
    if unknown := [key for key in changes if not hasattr(config, key)]:
        raise ParingError(f"model.args: the configuration of {settings.name} has no {name_some(unknown)}")
    config.update(changes)
    if not settings.trust_remote_code:
        _refuse_fetched_kernels(vars(config) | changes)
    return config


def modality(settings: ModelConfig) -> str:
    """Return what the model takes: `text`, `images` or `audio`.

    Some image and speech models have a vocabulary too, so transformers' lists of such models are looked at first.
    """
    config = configuration(settings)
    from transformers.models.auto import modeling_auto as auto

    classifies_texts = has_architecture(settings, "ForSequenceClassification")
    if not classifies_texts and config.model_type in auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return "images"
    speech = auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES | auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
    if config.model_type in speech:
        return "audio"
    return "text" if hasattr(config, "vocab_size") else "images"


def takes_text(settings: ModelConfig) -> bool:
    return modality(settings) == "text"


def is_multi_label(settings: ModelConfig) -> bool:
    """Return whether the model comes with a trained head whose classes do not exclude each other."""
    problem = getattr(configuration(settings), "problem_type", None)
    return problem == "multi_label_classification" and bool(label_names(settings))


def pad_id(settings: ModelConfig) -> int | None:
    """Return the token to pad batches with. A decoder with a classifier's head finds each text's end by this token.

    It is the configuration's pad token, if that is valid. Otherwise it is the first usable one of the tokenizer's pad
    token, the end tokens, the start token, and the last token of the vocabulary.
    """
    config = configuration(settings)

    def is_token(token: object) -> bool:
        return isinstance(token, int) and 0 <= token < config.vocab_size

    configured = getattr(config, "pad_token_id", None)
    if is_token(configured):
        return configured
    tokenizer = None
    with suppress(ParingError), loading(settings) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(settings.name, **hub_options(settings))
    ends_and_start = [*(listed(getattr(config, "eos_token_id", None)) or []), getattr(config, "bos_token_id", None)]
    if tokenizer is None:
        return next(filter(is_token, ends_and_start), None)
    # A token that the tokenizer appends to every text would be taken for padding, and the model would read the one
    # before it. The tokens of any text show which that is.
    tokens = tokenizer("a")["input_ids"]
    closing_token = tokens[-1] if tokens else None
    candidates = [tokenizer.pad_token_id, *ends_and_start, config.vocab_size - 1]
    return next((token for token in candidates if token != closing_token and is_token(token)), None)


def padding_side(settings: ModelConfig) -> str:
    """Return the side to pad on. A head that reads the last position, as XLNet's does, needs the text's end there."""
    return "left" if getattr(configuration(settings), "summary_type", None) == "last" else "right"


def label_names(settings: ModelConfig, *heads: str) -> list[str]:
    """Return the names of the model's classes if it comes with a trained head, or else an empty list.

    `heads` are the endings of the class names that count, such as ForObjectDetection. By default they are those of
    classifiers.
    """
    if not has_architecture(settings, *(heads or _CLASSIFIER_HEADS)):
        return []
    names = configuration(settings).id2label
    return [str(names[index]) for index in sorted(names)]


def most_tokens(settings: ModelConfig) -> int | None:
    """Return how many tokens the model takes, or None if it has no limit."""
    return positions_in(configuration(settings))


def positions_in(config: Any) -> int | None:
    """Return how many tokens a configuration allows, or None if it sets no limit, like XLNet's."""
    positions = int(getattr(config, "max_position_embeddings", None) or 0)
    if positions < 1:
        return None
    if re.search("roberta|mpnet|camembert|longformer|luke|xmod|ibert|data2vec-text", config.model_type):
        return positions - 2  # these models number their positions from 2, after the index of the padding token
    return positions


def image_processor(settings: ModelConfig) -> Any:
    """Return the model's image processor, or None for a folder that has none."""
    if Path(settings.name).is_dir() and not any(Path(settings.name).glob("*processor_config.json")):
        return None
    with loading(settings) as transformers:
        return transformers.AutoImageProcessor.from_pretrained(settings.name, **hub_options(settings))


def has_architecture(settings: ModelConfig, *endings: str) -> bool:
    """Return whether this is a model of transformers that was saved from a class with one of these `endings`."""
    return settings.kind == "hf" and any(name.endswith(endings) for name in configuration(settings).architectures or ())


def _auto_class(settings: ModelConfig, classes: int, purpose: str | None) -> str:
    """Return the name of the class of transformers that builds this model. The arguments are those of `build`."""
    if not classes and has_architecture(settings, "EncoderModel"):  # such as a T5 without its decoder
        return "AutoModelForTextEncoding"
    if purpose:
        return f"AutoModelFor{purpose}"
    if not classes:
        return "AutoModel"
    return "AutoModelForSequenceClassification" if takes_text(settings) else "AutoModelForImageClassification"


def build(settings: ModelConfig, classes: int, *, pretrained: bool, purpose: str | None = None) -> nn.Module:
    """Build the model with a head for `purpose`, such as ObjectDetection. `classes` is the number of classes.

    Without a `purpose`, it gets a classifier's head, or no head if `classes` is 0. It computes attention with plain
    operators, which every exporter and tracer can follow.
    """
    config = configuration(settings)
    pretrained_classes = label_names(settings, f"For{purpose}") if purpose else label_names(settings)
    if classes:
        config.num_labels = classes  # the classes keep their names if their number stays the same
    config.update({"use_cache": False, "return_dict": True, "output_hidden_states": False})
    # These two would add further outputs: XLNet's memory, and the logits of the routers in a mixture of experts.
    config.update({key: False for key in ("use_mems_eval", "output_router_logits") if hasattr(config, key)})
    if takes_text(settings):
        config.pad_token_id = pad_id(settings)
    options = {"trust_remote_code": settings.trust_remote_code, "attn_implementation": "eager", "dtype": "float32"}
    # A setting such as `num_local_experts` shows that the model is a mixture of experts.
    if any("experts" in key and isinstance(value, int) for key, value in vars(config).items()):
        # This is the only implementation of experts that has no branches and needs no special kernel.
        options["experts_implementation"] = "batched_mm"
    with loading(settings) as transformers:
        auto_class = getattr(transformers, _auto_class(settings, classes, purpose))
        if not pretrained:
            return auto_class.from_config(config, **options)  # type: ignore[no-any-return]
        model, report = auto_class.from_pretrained(
            settings.name,
            config=config,
            revision=settings.revision,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    # An entry of "mismatched_keys" is a weight's name followed by its two shapes.
    lacking = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    # The pooler is the layer that sums a text up in one vector. It may be missing unless the file's own head is used.
    has_new_head = len(pretrained_classes) != classes
    if not classes:  # the model is only a body, or has a head that is no classifier's
        lacking = [key for key in lacking if "pooler" not in key]
    elif has_new_head:  # so only the body must be in the file
        lacking = [key for key in lacking if key.startswith(f"{model.base_model_prefix}.") and "pooler" not in key]
    if lacking:
        raise ParingError(f"the weights of {settings.name} lack {name_some(lacking, 4)}, or have other shapes there")
    return model.train()  # type: ignore[no-any-return]


def refuse_encoder_decoder(config: Any, name: str) -> None:
    """Refuse a model whose configuration says that it generates with both an encoder and a decoder."""
    if config.is_encoder_decoder:
        raise ParingError(
            f"{name} generates with an encoder and a decoder. Of such models, Paring takes Whisper with a folder of "
            "audio, and T5, BART and Marian with a table of texts. Otherwise, pass the encoder alone to paring.compress"
        )
