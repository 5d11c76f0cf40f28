"""The families of models that llama.cpp runs, and how a GGUF file describes each.

Every `config` here is a model's config from transformers. "Rope" is the rotary position embedding, and YaRN is one way
to stretch it to longer texts. A "block" is one transformer layer, and a tensor's `key` is its name in transformers.
"""

from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.system.files import PlainData

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma2": "gemma2",
    "phi3": "phi3",
    "gpt2": "gpt2",
    "gemma3_text": "gemma3",
}
"""llama.cpp's name for each of transformers' model types."""
# These three sets of settings are the parts of `_ASSUMED`. A mixture is a mixture of experts.
_USUAL = {"hidden_act": "silu", "attention_bias": False}
_MIXTURE = {**_USUAL, "mlp_only_layers": [], "decoder_sparse_step": 1}
_GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False, "use_bidirectional_attention": False}
_ASSUMED: dict[str, PlainData] = {
    "llama": {"hidden_act": "silu"},
    "qwen2moe": {**_MIXTURE, "norm_topk_prob": False},
    "qwen3moe": {**_MIXTURE, "norm_topk_prob": True},
    "gemma2": {**_GEMMA, "tie_word_embeddings": True},
    "gemma3": {**_GEMMA, "attn_logit_softcapping": None},
    "gpt2": {"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
}
"""The settings of transformers that llama.cpp's code takes for granted. A family not listed has `_USUAL`."""
# The number of blocks in the largest Gemma of each family. llama.cpp knows that model by this number, and gives it
# another query scale than the smaller ones.
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3_text": 62}
_NO_CAP = 1e4  # a soft cap turns x into cap * tanh(x / cap), and this one is so high that it stands for none
_ROPE_TYPES = ("default", "linear", "yarn")  # these are accepted for every family
_FAMILY_ROPE_TYPES = {"llama": ("llama3",), "phi3": ("longrope",)}  # and these for one family each
# llama.cpp assumes these settings of YaRN, since it does not read them from the files of these families.
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def _rope(config: Any, layer_type: str = "full_attention") -> PlainData:
    """Return the parameters of the rotary embedding. If they differ between blocks, return those of `layer_type`."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return dict(parameters.get(layer_type, parameters))


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def context_length(config: Any) -> int:
    """Return the longest text, in tokens, on which the file computes what the model does.

    llama.cpp has sliding-window attention only for a Gemma that also has blocks of full attention. Any other model with
    a sliding window is right only up to the window's length.
    """
    # If the config does not list its blocks' types, any window that it has applies to every block.
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None)
    llamacpp_slides = config.model_type.startswith("gemma") and "full_attention" in layer_types
    if window and "sliding_attention" in layer_types and not llamacpp_slides:
        return int(min(config.max_position_embeddings, window))
    return int(config.max_position_embeddings)


def _departures_from(assumed: PlainData, settings: PlainData) -> list[str]:
    """Return `key=value` for each of the `settings` that is not None, and differs from what is `assumed`."""
    return [
        f"{key}={settings[key]}"
        for key, assumed_value in assumed.items()
        if settings.get(key) not in (None, assumed_value)
    ]


def architecture_of(config: Any) -> str:
    """Return llama.cpp's name for the model. Refuse one that it would compute differently."""
    name = ARCHITECTURES.get(config.model_type)
    if name is None:
        raise ParingError(
            f"target=llamacpp cannot write the architecture {config.model_type}; it takes {', '.join(ARCHITECTURES)}"
        )
    unsupported = _departures_from(_ASSUMED.get(name, _USUAL), vars(config))
    rope = _rope(config)
    rope_type = rope.get("rope_type", "default")
    # With "attention_factor" or "mscale", the config sets a scale of its own for the attention.
    if rope_type not in _ROPE_TYPES + _FAMILY_ROPE_TYPES.get(name, ()) or rope.keys() & {"attention_factor", "mscale"}:
        unsupported.append(f"rope_parameters={rope}")
    if rope_type == "yarn":
        unsupported += _departures_from(_YARN, rope)
    if unsupported:
        raise ParingError(f"llama.cpp's {name} cannot run a model with {' and '.join(unsupported)}")
    return name


def _assumed_query_scalar(config: Any) -> int:
    """Return the `query_pre_attn_scalar` that llama.cpp infers from a Gemma's sizes."""
    is_largest = config.num_hidden_layers == _LARGEST_GEMMAS[config.model_type]
    return int(config.hidden_size // config.num_attention_heads if is_largest else head_size(config))


def _slides_by_block(config: Any) -> list[bool]:
    """Return whether llama.cpp is to slide a window in each block of a Gemma.

    It slides in none if the model has no block of full attention, and `context_length` then ends at the window.
    """
    return [kind == "sliding_attention" and "full_attention" in config.layer_types for kind in config.layer_types]


def attention_mismatch(config: Any) -> str | None:
    """Return how llama.cpp would compute this Gemma's attention differently from the model, or None if it would not.

    llama.cpp infers the query scale from the model's sizes, and expects full attention in every n-th block.
    """
    if config.model_type not in _LARGEST_GEMMAS:  # it is no Gemma
        return None
    slides = _slides_by_block(config)
    full = [index for index, is_sliding in enumerate(slides) if not is_sliding]
    period = full[0] + 1
    every_nth_block = list(range(period - 1, len(slides), period))  # such as 5, 11, 17 for every sixth block
    if full != every_nth_block:
        return f"llama.cpp needs a Gemma's blocks of full attention at even steps, but they would be {full}"
    if config.query_pre_attn_scalar != _assumed_query_scalar(config):
        return f"llama.cpp scales the attention of a Gemma of {len(slides)} blocks otherwise"
    return None


@torch.no_grad()
def fold_query_scale(model: Any) -> None:
    """Give a Gemma the scale of attention that llama.cpp assumes, and move the difference into its queries."""
    config = model.config
    if config.model_type not in _LARGEST_GEMMAS:  # it is no Gemma
        return
    assumed = _assumed_query_scalar(config)
    # The attention divides its scores by the square root of this scalar, so the queries make up for the change.
    factor = (assumed / config.query_pre_attn_scalar) ** 0.5
    config.query_pre_attn_scalar = assumed
    if factor == 1:
        return
    for block in model.model.layers:
        attention = block.self_attn
        attention.scaling = assumed**-0.5
        if config.model_type == "gemma2":
            attention.q_proj.weight.mul_(factor)
        else:  # Gemma 3 normalises its queries and multiplies them by 1 + weight, so that sum gets the factor
            attention.q_norm.weight.mul_(factor).add_(factor - 1)


def row_order(config: Any, key: str, rows: int) -> Tensor:
    """Return the order of a tensor's rows in the file.

    In transformers, a Llama's rotary embedding pairs each row of a head's first half with one of its second half. In
    llama.cpp it pairs neighbouring rows, so the rows of the query and key projections are interleaved.
    """
    order = torch.arange(rows)
    if ARCHITECTURES[config.model_type] == "llama" and key.split(".")[-2] in ("q_proj", "k_proj"):
        # For a head of 6 rows, this gives 0, 3, 1, 4, 2, 5.
        return order.reshape(-1, 2, head_size(config) // 2).mT.flatten()
    return order


def constant_added_to(config: Any, key: str) -> float:
    """Return the constant that is added to a tensor in the file. It is 1 for a Gemma's norms, which use 1 + weight."""
    return 1.0 if config.model_type.startswith("gemma") and key.endswith("norm.weight") else 0.0


def _describe_rope(file: Any, config: Any) -> None:
    """Add the rotary embedding to a `gguf.GGUFWriter`, as the blocks of full attention have it, if there are any."""
    from gguf import RopeScalingType
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    layer_types = getattr(config, "layer_types", None) or ["full_attention"]
    rope = _rope(config, "full_attention" if "full_attention" in layer_types else "sliding_attention")
    rope_type = rope.get("rope_type")
    rotated_size = int(head_size(config) * rope.get("partial_rotary_factor", 1))
    file.add_rope_dimension_count(rotated_size)
    file.add_rope_freq_base(rope["rope_theta"])
    if rope_type in ("linear", "yarn"):
        file.add_rope_scaling_type(RopeScalingType(rope_type))
        file.add_rope_scaling_factor(rope["factor"])
    if rope_type in ("yarn", "longrope"):
        file.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    # Each of the `ROPE_INIT_FUNCTIONS` returns a pair: the scaled frequencies, and a factor for the attention.
    if rope_type == "llama3":  # the file holds the factor by which each plain frequency is divided
        plain = rope["rope_theta"] ** -(torch.arange(0, rotated_size, 2) / rotated_size)
        file.add_tensor("rope_freqs.weight", (plain / ROPE_INIT_FUNCTIONS[rope_type](config)[0]).numpy())
    if rope_type == "longrope":
        file.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS[rope_type](config)[1])
        for length in ("long", "short"):
            file.add_tensor(f"rope_factors_{length}.weight", torch.tensor(rope[f"{length}_factor"]).float().numpy())


def _describe_gemma(file: Any, config: Any, name: str) -> None:
    """Add a Gemma's sliding window and soft caps to a `gguf.GGUFWriter`."""
    if cause := attention_mismatch(config):
        raise ParingError(f"{cause}; use target=cpu")
    slides = _slides_by_block(config)
    if any(slides):
        file.add_sliding_window(config.sliding_window)
    elif name == "gemma2":  # a window as long as the context never slides
        file.add_sliding_window(context_length(config))
    file.add_rope_freq_base_swa(_rope(config, "sliding_attention")["rope_theta"])
    if any(slides):
        file.add_sliding_window_pattern(slides.index(False) + 1)  # the n for which every n-th block has full attention
    if name == "gemma2":
        file.add_attn_logit_softcapping(config.attn_logit_softcapping or _NO_CAP)
    if name == "gemma2" or config.final_logit_softcapping:
        file.add_final_logit_softcapping(config.final_logit_softcapping or _NO_CAP)


def describe_model(file: Any, config: Any) -> None:
    """Add the model's sizes to a `gguf.GGUFWriter`."""
    name = architecture_of(config)
    heads = config.num_attention_heads
    file.add_context_length(context_length(config))
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_head_count(heads)
    if name == "gpt2":
        file.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        file.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count_kv(config.num_key_value_heads or heads)
    file.add_key_length(head_size(config))
    file.add_value_length(head_size(config))
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    _describe_rope(file, config)
    if name == "llama":
        file.add_vocab_size(config.vocab_size)
    if name == "phi3":
        file.add_sliding_window(0)  # the context ends where a window would begin to slide
        if _rope(config).get("rope_type") not in ("yarn", "longrope"):
            file.add_rope_scaling_orig_ctx_len(config.original_max_position_embeddings)
    if hasattr(config, "num_experts_per_tok"):  # a mixture of experts
        file.add_expert_count(getattr(config, "num_experts", None) or config.num_local_experts)
        file.add_expert_used_count(config.num_experts_per_tok)
    if "moe" in name:  # Qwen's mixtures, and not Mixtral, which llama.cpp counts as a Llama
        file.add_expert_feed_forward_length(config.moe_intermediate_size)
    if name == "qwen2moe":
        file.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    if name.startswith("gemma"):
        _describe_gemma(file, config, name)
