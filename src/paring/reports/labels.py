"""A recipe in a few words, such as "half the MACs + int8"."""

import re
from collections.abc import Mapping
from typing import Any

_SHARES = {0.5: "half the", 0.25: "a quarter of the"}
_GOALS = {"macs": "MACs", "weights": "weights", "latency": "time"}


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _cut(section: Mapping[str, Any]) -> str:
    for key, what in _GOALS.items():
        if (share := section.get(key)) is not None:
            return f"{_SHARES.get(share, _percent(share))} {what}"
    left = round(1 - (section.get("sparsity") or 0), 6)
    return f"{_SHARES.get(left, _percent(left))} channels"


def _part(group: str, section: Mapping[str, Any], language: bool) -> str:
    kind = str(section.get("kind", "none"))
    if (group, kind) in (("shrink", "channels"), ("prune", "channel")):
        return _cut(section)
    if (group, kind) == ("shrink", "blocks"):
        return (
            f"{count} block{'s' * (count > 1)} fewer"
            if (count := section.get("count"))
            else f"blocks for {_cut(section)}"
        )
    if (group, kind) == ("resize", "input"):
        return f"{100 * section.get('scale', 1):.0f}% resolution"
    if group == "prune" and kind in ("asp", "srste", "obs", "gradual", "magnitude", "sensitive", "init", "imp", "rigl"):
        if section.get("sparsity") is not None:
            return f"{_percent(section['sparsity'])} sparse"
        return f"{section['n']}:{section['m']}" if "m" in section else "sparse"
    if group == "quant" and kind in ("ptq", "qat", "lsq"):
        if section.get("format", "int") != "int" and not section.get("size_budget"):
            return str(section["format"])
        if language and (budget := section.get("size_budget")):
            return f"{budget / 1e6:.4g} MB" if budget > 1 else f"{_percent(budget)} of the bytes"
        bits = section.get("weight_bits", 8)
        return (
            "mixed bits" if section.get("size_budget") else "int8" if bits in (7, 8) and not language else f"{bits}-bit"
        )
    return str(section.get("_target_", kind)).rpartition(".")[2]


def short_label(config: Mapping[str, Any]) -> str:
    groups = [group for group in ("resize", "shrink", "prune", "quant") if isinstance(config.get(group), Mapping)]
    language = (config.get("data") or {}).get("kind") == "text"
    parts = [_part(group, config[group], language) for group in groups if config[group].get("kind", "none") != "none"]
    return " + ".join(["an earlier run"] * bool(config.get("start")) + parts) or "dense"


def job_title(config: Mapping[str, Any]) -> str:
    """Such as "resnet18 on flowers"."""
    model, data = (config.get(group) or {} for group in ("model", "data"))
    names = [
        re.split(r"[/\\]", str(model.get("name") or ""))[-1] or model.get("_target_") or model.get("kind"),
        data.get("_target_") or data.get("kind"),
    ]
    if data.get("kind") in ("folder", "table", "text"):
        names[1] = (
            str(data.get("root") or data.get("test") or data.get("train") or "its own text")
            .replace("\\", "/")
            .rstrip("/")
            .rpartition("/")[2]
        )
    return " on ".join(str(name) for name in names if name) or "runs"
