"""Loading Hugging Face's causal language models, and preparing them for compression.

`settings` is the `model` section of Paring's config. A window is one sequence of tokens that the model is given. A
"packed" layer stores its quantized weight as compressed-tensors does, with several values in each integer.
"""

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
_LANGUAGE_PART = {
    r"^language_model\.(model\.|lm_head\.)": r"\1",  # language_model.lm_head.weight becomes lm_head.weight
    r"^model\.language_model\.": "model.",  # model.language_model.norm.weight becomes model.norm.weight
}
"""Renames the weights in the checkpoint of a model that also takes images to those of its language model."""


def stored_dtype(settings: ModelConfig) -> torch.dtype:
    return configuration(settings).dtype or torch.float32


def generation_settings(settings: ModelConfig, model: Any) -> Any:
    """Return the checkpoint's own generation config, which a model that was rebuilt from its configuration lacks."""
    if settings.kind == "hf":
        with suppress(OSError):
            return type(model.generation_config).from_pretrained(settings.name, revision=settings.revision)
    return model.generation_config


def window_length(positions: int | None, asked: int | None) -> int:
    """Return the number of tokens in a window. `positions` is the most that the model takes, if it has a limit.

    If the user has `asked` for a length, that is used, and it must be within the limit. Otherwise the length is 2048,
    or the limit if that is less.
    """
    if positions and asked and asked > positions:
        raise ParingError(f"data.sequence_length={asked} is beyond the model's {positions} positions")
    return asked or min(positions or _USUAL_LENGTH, _USUAL_LENGTH)


def load_language_model(settings: ModelConfig, *, download: bool = True, quantized: bool = False) -> nn.Module:
    """Load a model in its checkpoint's own dtype. Without `download`, its weights are random.

    A checkpoint with packed, quantized weights is refused unless `quantized` is true, in which case they are unpacked.
    """
    config = configuration(settings)
    is_packed = hasattr(config, "quantization_config")
    if is_packed and not quantized:
        raise ParingError(f"model.name={settings.name} is quantized already; start from its float weights")
    for architecture in config.architectures or ():
        # A name such as BertForMaskedLM states another task. One without "For", such as GPT2LMHeadModel, is let pass.
        if "For" in architecture and not architecture.endswith("ForCausalLM"):
            raise ParingError(
                f"data=text needs a model that predicts the next token, but {settings.name} is a {architecture}"
            )
    with loading(settings) as transformers, redirect_stderr(io.StringIO()):  # hides compressed-tensors' progress bars
        auto_class = transformers.AutoModelForCausalLM
        if download and settings.pretrained:
            options = hub_options(settings)
            if is_packed:
                options["disable_mmap"] = True  # or the whole mapped file stays in memory beside the unpacked weights
            if hasattr(config, "is_text_part"):  # `configuration` sets this for a model that also takes images
                options["key_mapping"] = _LANGUAGE_PART
            model, report = auto_class.from_pretrained(
                settings.name, config=config, dtype="auto", output_loading_info=True, **options
            )
            if lacking := sorted(report["missing_keys"]):
                raise ParingError(f"the weights of {settings.name} lack {name_some(lacking, 4)}")
        else:
            model = auto_class.from_config(
                config, dtype=stored_dtype(settings), trust_remote_code=settings.trust_remote_code
            )
        if is_packed:
            _unpack(model)
    return as_language_model(model, marks_never_packed=not quantized)


def folder_settings(folder: Path) -> ModelConfig:
    """Return the settings that load a model's folder. A folder never supplies code to run."""
    return ModelConfig(name=str(folder.absolute()), pretrained=True, args=None, trust_remote_code=False)


def as_language_model(model: nn.Module, *, marks_never_packed: bool = True) -> nn.Module:
    """Prepare a model of transformers in place, so that it keeps no cache of keys and values unless a call asks.

    With `marks_never_packed`, a layer that must not be stored packed gets the attribute `never_packed`, which means
    "cannot be packed".
    """
    if marks_never_packed:
        _mark_never_packed(model)
    model.register_forward_pre_hook(_without_cache, with_kwargs=True)
    return model


def _empty_copy(model: Any) -> Any:
    """Build a new model from this model's config, on the meta device, so that its tensors hold no data."""
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


def require_as_configured(model: Any) -> None:
    """Refuse a model whose tensors differ from those that its config describes.

    The shipped folder is loaded by building a model from that config.
    """
    configured = {key: tensor.shape for key, tensor in _empty_copy(model).state_dict().items()}
    actual = {key: tensor.shape for key, tensor in model.state_dict().items()}
    if adapters := [key for key in actual.keys() - configured.keys() if re.search("(?i)lora|adapter", key)]:
        raise ParingError(
            f"the model has adapters, such as {min(adapters)}. Merge them into its weights first, as PEFT's "
            "merge_and_unload() does"
        )
    # `^` leaves the tensors that only one of the two has, and those whose shapes differ.
    if differing := sorted({key for key, _ in actual.items() ^ configured.items()}):
        raise ParingError(
            f"the model's config describes other tensors than it has, in {name_some(differing, 3)}, so the result "
            "would not load. Bring model.config up to date"
        )


def _initialisation_reads_weight(empty_model: Any, name: str) -> bool:
    """Return whether initialising the layer `name`, or any module around it, fails if the layer has no weight."""
    parameters = empty_model.get_submodule(name)._parameters
    weight = parameters.pop("weight")
    path = name.split(".")
    try:
        with torch.device("meta"):
            for depth in range(len(path) + 1):  # from the whole model down to the layer itself
                empty_model._init_weights(empty_model.get_submodule(".".join(path[:depth])))
    except AttributeError:
        return True
    finally:
        parameters["weight"] = weight
    return False


def _mark_never_packed(model: Any) -> None:
    """Set the attribute `never_packed` on the linear layers that must not be stored packed.

    transformers runs the model's initialisation while it loads a folder. A packed layer has no `weight` at that time,
    so loading fails if the initialisation reads it. To find such layers, one layer of each kind is tried without its
    weight, in an empty copy of the model.
    """
    empty_model = _empty_copy(model)
    fails = {}  # for each kind of layer, whether the initialisation fails without its weight
    for name, layer in empty_model.named_modules():
        if isinstance(layer, nn.Linear):
            kind = re.sub(r"\d+", "", name)  # the name without its block's number
            if kind not in fails:
                fails[kind] = _initialisation_reads_weight(empty_model, name)
            if fails[kind]:
                model.get_submodule(name).never_packed = True


@torch.no_grad()
def _unpack(model: nn.Module) -> None:
    """Turn packed layers into plain ones, and remove the wrappers that compressed-tensors puts around `forward`.

    Those wrappers form reference cycles, which would keep each copy of a block in memory.
    """
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.offload import remove_dispatch

    # Only a quantized layer has a `weight_scale`.
    for layer in [module for module in model.modules() if hasattr(module, "weight_scale")]:
        input_scheme = layer.quantization_scheme.input_activations  # type: ignore[union-attr]
        if input_scheme is not None:
            layer.register_forward_pre_hook(partial(_round_tokens, input_scheme))
        decompress_module(layer)
        return_freed_memory()  # hands the packed weight's memory back to the system
    # compressed-tensors finishes unpacking in a hook on the first call, which then removes itself.
    model(torch.ones(1, 1, dtype=torch.long))
    for module in remove_dispatch(model).modules():
        vars(module).pop("forward", None)  # a wrapper is set on the object, and hides its class's own `forward`


def _round_tokens(scheme: Any, layer: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """Round a layer's inputs as compressed-tensors does, with a scale that is computed for each token."""
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    scale, zero = compute_dynamic_scales_and_zp(value=inputs[0], args=scheme, module=layer)
    return fake_quantize(inputs[0], scale, zero, scheme)  # type: ignore[no-any-return]


def _without_cache(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Switch the cache off for a call that does not ask for one.

    This is a hook, so that the model's config, which is shipped, keeps its own default.
    """
    return args, {"use_cache": False, **kwargs}
