"""Hugging Face's causal language models."""

import copy
import io
import re
from contextlib import redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paring.config.schema import ModelConfig
from paring.errors import ParingError, name_some
from paring.models.hugging_face import configuration, hub_options, loading
from paring.system.allocator import return_freed_memory

_USUAL_LENGTH = 2048  # tokens in a window
_LANGUAGE_PART = {r"^language_model\.(model\.|lm_head\.)": r"\1", r"^model\.language_model\.": "model."}
"""Maps the keys of a model that also takes images to those of its language model."""


def stored_dtype(settings: ModelConfig) -> torch.dtype:
    return getattr(configuration(settings), "dtype", None) or torch.float32


def generation_settings(settings: ModelConfig, model: Any) -> Any:
    """Return the checkpoint's own generation config, which a model that was rebuilt from its configuration lacks."""
    if settings.kind == "hf":
        with suppress(OSError):
            return type(model.generation_config).from_pretrained(settings.name, revision=settings.revision)
    return model.generation_config


def window_length(most: int | None, asked: int | None) -> int:
    """Return the tokens in a window: as `asked`, or else the usual number, within the model's `most` positions."""
    if most and (asked or 0) > most:
        raise ParingError(f"data.sequence_length={asked} is beyond the model's {most} positions")
    return asked or min(most or _USUAL_LENGTH, _USUAL_LENGTH)


def _pretrained(auto_class: Any, settings: ModelConfig, found: Any) -> Any:
    """Load the checkpoint that has the configuration `found`, and refuse one that lacks any weights."""
    options = hub_options(settings)
    if hasattr(found, "quantization_config"):
        options["disable_mmap"] = True  # or all of the file stays beside what it unpacks to
    if hasattr(found, "is_text_part"):
        options["key_mapping"] = _LANGUAGE_PART
    model, report = auto_class.from_pretrained(
        settings.name, config=found, dtype="auto", output_loading_info=True, **options
    )
    if lacking := sorted(report["missing_keys"]):
        raise ParingError(f"the weights of {settings.name} lack {name_some(lacking, 4)}")
    return model


def load_language_model(settings: ModelConfig, *, download: bool = True, quantized: bool = False) -> nn.Module:
    """Load a model in its checkpoint's own dtype. Only with `quantized` may that be packed; it is then unpacked."""
    found = configuration(settings)
    packed = hasattr(found, "quantization_config")
    if packed and not quantized:
        raise ParingError(f"model.name={settings.name} is quantized already; start from its float weights")
    for kind in found.architectures or ():
        if "For" in kind and not kind.endswith("ForCausalLM"):
            raise ParingError(f"data=text needs a model that predicts the next token, but {settings.name} is a {kind}")
    with loading(settings) as transformers, redirect_stderr(io.StringIO()):  # compressed-tensors draws bars
        auto_class = transformers.AutoModelForCausalLM
        if download and settings.pretrained:
            model = _pretrained(auto_class, settings, found)
        else:
            model = auto_class.from_config(
                found, dtype=stored_dtype(settings), trust_remote_code=settings.trust_remote_code
            )
        if packed:
            _unpack(model)
    return as_language_model(model, marked=not quantized)


def folder_settings(folder: Path) -> ModelConfig:
    """Return the settings that load a model's folder. A folder never supplies code to run."""
    return ModelConfig(name=str(folder.absolute()), pretrained=True, args=None, trust_remote_code=False)


def as_language_model(model: nn.Module, *, marked: bool = True) -> nn.Module:
    """Prepare a model of transformers in place. With `marked`, the layers that cannot be packed say so."""
    if marked:
        _mark_unpackable(model)
    model.register_forward_pre_hook(_without_cache, with_kwargs=True)
    return model


def _twin_of(model: Any) -> Any:
    """Return the model that this one's config describes, on the meta device, where it holds no data."""
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def require_as_configured(model: Any) -> None:
    """Refuse a model whose tensors are not those that its config gives, since what ships is loaded by that config."""
    wanted = {key: tensor.shape for key, tensor in _twin_of(model).state_dict().items()}
    own = {key: tensor.shape for key, tensor in model.state_dict().items()}
    if adapters := [key for key in own.keys() - wanted.keys() if "lora" in key.lower() or "adapter" in key.lower()]:
        raise ParingError(
            f"the model has adapters, such as {min(adapters)}. Merge them into its weights first, as PEFT's "
            "merge_and_unload() does"
        )
    if other := sorted(key for key in own.keys() | wanted.keys() if own.get(key) != wanted.get(key)):
        raise ParingError(
            f"the model's config describes other tensors than it has, in {name_some(other, 3)}, so the result would "
            "not load. Bring model.config up to date"
        )


def _initialisation_reads_weight(twin: Any, name: str) -> bool:
    """Return whether the initialisation of any module, from the model down to this layer, fails without its weight."""
    parameters = twin.get_submodule(name)._parameters
    weight = parameters.pop("weight")
    path = name.split(".")
    try:
        with torch.device("meta"):
            for depth in range(len(path) + 1):
                twin._init_weights(twin.get_submodule(".".join(path[:depth])))
    except AttributeError:
        return True
    finally:
        parameters["weight"] = weight
    return False


def _mark_unpackable(model: Any) -> None:
    """Mark the linear layers whose weight the model's initialisation reads, which runs as a folder is loaded.

    A packed layer has no weight then. Each kind of layer is tried without one, in a twin that holds no data.
    """
    twin = _twin_of(model)
    fails = {}
    for name, layer in twin.named_modules():
        kind = re.sub(r"\d+", "", name)
        if isinstance(layer, nn.Linear) and kind not in fails:
            fails[kind] = _initialisation_reads_weight(twin, name)
    for name, layer in model.named_modules():
        if fails.get(re.sub(r"\d+", "", name)):
            vars(layer)["unpackable"] = True


@torch.no_grad()
def _unpack(model: nn.Module) -> None:
    """Turn packed layers into plain ones, without compressed-tensors' wrappers.

    Those refer to themselves, so each copy of a block would linger.
    """
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.offload import remove_dispatch

    for layer in [module for module in model.modules() if hasattr(module, "weight_scale")]:
        inputs = layer.quantization_scheme.input_activations  # type: ignore[union-attr]
        if inputs is not None:
            layer.register_forward_pre_hook(partial(_round_tokens, inputs))
        decompress_module(layer)
        return_freed_memory()
    model(torch.ones(1, 1, dtype=torch.long))
    for module in remove_dispatch(model).modules():
        vars(module).pop("forward", None)


def _round_tokens(scheme: Any, layer: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """Round each token's inputs as compressed-tensors does."""
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    scale, zero = compute_dynamic_scales_and_zp(value=inputs[0], args=scheme, module=layer)
    return fake_quantize(inputs[0], scale, zero, scheme)  # type: ignore[no-any-return]


def _without_cache(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Switch the cache off for a call that does not ask for one. The config, which ships, keeps its own default."""
    return args, {"use_cache": False, **kwargs}
