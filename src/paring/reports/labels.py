"""A recipe and its gains in a few words, such as "half the MACs + int8" and "2.0x faster".

A recipe is a choice of compression methods. Each has a `section` of the config, such as `prune`, whose "kind" names it.
"""

import re

from paring.plugins.registry import TASKS
from paring.records.summaries import Figures, is_faster
from paring.system.files import PlainData

_SHARE_WORDS = {0.5: "half the", 0.25: "a quarter of the"}
# The keys of a config's section that say what share is left, and the word for each.
_GOALS = {"macs": "MACs", "weights": "weights", "latency": "time"}
# The kinds of `prune` that set weights to zero, rather than remove channels.
_MASKING_KINDS = ("asp", "srste", "obs", "gradual", "magnitude", "sensitive", "init", "imp", "rigl")


def ratio_in_words(ratio: float, better: str, worse: str, digits: int = 1) -> str:
    """Write a ratio as "2.0x smaller", with the word `better`. One below 1 is inverted, and gets the word `worse`."""
    if round(ratio, digits) >= 1:
        return f"{ratio:.{digits}f}x {better}"
    return f"{1 / ratio:.{digits}f}x {worse}"


def speed_in_words(figures: Figures, digits: int = 1) -> str:
    """Write a file's speed-up in words. It is "no faster" if the timing cannot tell it from the dense file."""
    if is_faster(figures) is None:
        return "no faster"
    return ratio_in_words(figures["speedup"], "faster", "slower", digits)


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _share_in_words(share: float) -> str:
    return _SHARE_WORDS.get(share, _percent(share))


def _what_is_left(section: PlainData) -> str:
    """Say what a cut leaves, such as "half the MACs"."""
    for key, what in _GOALS.items():
        if section.get(key) is not None:
            return f"{_share_in_words(section[key])} {what}"
    # "sparsity" is the share of the channels that is removed. The rounding lets what is left match `_SHARE_WORDS`.
    return f"{_share_in_words(round(1 - (section.get('sparsity') or 0), 6))} channels"


def _quantization_label(section: PlainData, by_blocks: bool) -> str:
    """Name what a config's `quant` section does. `by_blocks` is true for a language model that goes block by block."""
    if budget := section.get("size_budget"):
        if not by_blocks:
            return "mixed bits"
        return f"{budget / 1e6:.4g} MB" if budget > 1 else f"{_percent(budget)} of the bytes"  # bytes, or a share
    if section.get("format", "int") != "int":
        return str(section["format"])
    bits = section.get("weight_bits", 8)
    # Weights of 7 bits, which are the default, are stored and run as int8 too.
    return "int8" if bits in (7, 8) and not by_blocks else f"{bits}-bit"


def _method_label(group: str, section: PlainData, *, by_blocks: bool, generates: bool) -> str:
    """Name what the config's section for one `group`, such as "prune", does to the model."""
    match group, section["kind"]:
        case ("shrink", "channels") | ("prune", "channel"):
            return _what_is_left(section)
        case "shrink", "blocks":
            if count := section.get("count"):
                return f"{count} {'blocks' if count > 1 else 'block'} fewer"
            return f"blocks for {_what_is_left(section)}"
        case "resize", "input":
            # A model that generates text and can be resized is one of speech.
            return f"{100 * section.get('scale', 1):.0f}% {'padding' if generates else 'resolution'}"
        case "prune", kind if kind in _MASKING_KINDS:
            if section.get("sparsity") is not None:
                return f"{_percent(section['sparsity'])} sparse"
            return f"{section['n']}:{section['m']}" if "m" in section else "sparse"
        case "quant", "ptq" | "qat" | "lsq":
            return _quantization_label(section, by_blocks)
    # Any other method is named by its kind, or by the last part of its import path if it is the user's own.
    return str(section.get("_target_", section["kind"])).rpartition(".")[2]


def short_label(config: PlainData) -> str:
    """Name the config's methods in a few words each, or return "dense" if it has none."""
    data_kind = (config.get("data") or {}).get("kind")
    # Tell a language model by its data, such as `data=text`. That kind of data belongs to a task with `by_blocks` set.
    by_blocks = any(task.by_blocks and task.data_kind == data_kind for task in TASKS.values())
    task_name = (config.get("task") or {}).get("kind")
    generates = task_name in TASKS and TASKS[task_name].teacher_forced
    # The key `start` names a finished run whose compressed model this one compresses further.
    parts = ["an earlier run"] if config.get("start") else []
    for group in ("resize", "shrink", "prune", "quant"):
        section = config.get(group)
        if isinstance(section, dict) and section.get("kind", "none") != "none":
            parts.append(_method_label(group, section, by_blocks=by_blocks, generates=generates))
    return " + ".join(parts) or "dense"


def _last_part(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def job_title(config: PlainData) -> str:
    """Name the config's model and data, such as "resnet18 on flowers"."""
    model = config.get("model") or {}
    data = config.get("data") or {}
    model_name = _last_part(str(model.get("name") or "")) or model.get("_target_") or model.get("kind")
    if data.get("kind") in ("folder", "table", "text"):
        path = data.get("root") or data.get("test") or data.get("train") or "its own text"
        data_name: object = _last_part(str(path).rstrip("/\\"))
    else:
        data_name = data.get("_target_") or data.get("kind")
    return " on ".join(str(name) for name in (model_name, data_name) if name) or "runs"
