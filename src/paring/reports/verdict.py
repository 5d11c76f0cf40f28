"""What a finished run says: its figures against dense, what they mean, and which file to ship."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from paring.errors import name_some
from paring.plugins.registry import target_in, was_run
from paring.records.metrics import metric_in
from paring.records.summaries import NOISE, STAGES, Figures, KernelRow, Summary, is_faster, shipped_bytes, speeds_in
from paring.reports.terminal import say, show_table

HEADINGS = ("", "Dense", "Compressed", "Exported", "Against dense")
_BESIDES = {"cosine": "Cosine to dense", "auc": "ROC AUC"} | {
    f"map_{size}": f"mAP, {size} objects" for size in ("small", "medium", "large")
}
_ROWS = {
    "bytes": ("File bytes", "{:,}"),
    "latency_ms": ("Latency (ms)", "{:.3f}"),
    "prompt_tokens_per_second": ("Tokens a second, prompt", "{:,.1f}"),
    "tokens_per_second": ("Tokens a second, generated", "{:,.1f}"),
    "samples_per_second": ("Samples a second", "{:,.0f}"),
    "peak_bytes": ("Peak memory (bytes)", "{:,}"),
    "sparsity": ("Sparsity", "{:.1%}"),
    "macs": ("MACs", "{:,}"),
}


def _times(ratio: float, better: str, worse: str) -> str:
    return f"{ratio:.2f}x {better}" if round(ratio, 2) >= 1 else f"{1 / ratio:.2f}x {worse}"


def _how_to_call(summary: Summary, path: Path) -> None:
    if summary.get("objections"):
        say(f"Not worth shipping: {'; '.join(summary['objections'])}. It is in {path}")
    else:
        share = summary["coverage"]["compressed"]
        say(f"Ship {path}" + (f", in which only {share:.0%} of the weights are compressed" if 0 < share < 0.5 else ""))
    steps, target = summary["preprocessing"], target_in(summary)
    if "center_crop" in steps:
        say(f"  paring predict {shlex.quote(str(path))} IMAGE")
    if "max_length" in steps:
        say(f"  paring predict {shlex.quote(str(path))} TEXT")
    lines = target.usage(summary, path)
    if lines and not target.weights_only and "graph_shapes" not in summary["file"]:
        lines[-1] += f"  # {_inputs_in_words(summary)}"
    for line in lines:
        say(f"  {line}")


def _inputs_in_words(summary: Summary) -> str:
    if "tokenizer" in summary["preprocessing"]:
        return "any batch size and length, from the tokenizer beside it"
    shapes = " and ".join(map(str, summary["file"]["inputs"].values()))
    prepared = ", prepared as the file's metadata says" if "center_crop" in summary["preprocessing"] else ""
    return f"one sample is {shapes}{prepared}"


def _score_rows(summary: Summary) -> list[tuple[str, ...]]:
    """The score, or without labels how close the file is to the dense model."""
    metric, (dense, _, exported) = metric_in(summary), (stages := [summary[stage] for stage in STAGES])
    if metric.name not in exported:
        label = "Same class as dense" if "classes" in summary else "Close to dense"
        return [
            (label, "", "", f"{exported['dense_agreement']:.2%}", ""),
            ("Divergence from dense", "", "", f"{exported['divergence']:.4f}", ""),
        ]
    scores = (metric.shown(stage[metric.name]) if metric.name in stage else "" for stage in stages)
    change = metric.shown_points(metric.points * (exported[metric.name] - dense[metric.name]), "+")
    if metric.name == "perplexity":
        return [
            (f"Test {metric.title}", *scores, f"{change} points"),
            ("KL from dense", "", "", f"{exported['divergence']:.4f}", ""),
        ]
    if besides := [key for key in _BESIDES if key in exported and key != metric.name]:
        rows = [
            (_BESIDES[key], *(f"{stage[key]:.4f}" if key in stage else "" for stage in stages), "") for key in besides
        ]
        return [(f"Test {metric.title}", *scores, f"{change} points"), *rows]
    if "snr" not in exported:
        return [(f"Test {metric.title}", *scores, f"{change} points")]
    beside = (
        ("KL from dense", f"{exported['divergence']:.4f}")
        if metric.name == "top_class"
        else ("Signal to noise (dB)", f"{exported['snr']:.1f}")
    )
    return [(metric.heading, *scores, f"{change} points"), (beside[0], "", "", beside[1], "")]


def summary_rows(summary: Summary) -> list[tuple[str, ...]]:
    """Return the score, size and speed, and sparsity and MACs where a method changed them. The page has the rest."""
    dense, compressed, exported = (summary[stage] for stage in STAGES)
    stages = dense, compressed, {**exported, "bytes": (size := shipped_bytes(summary))}
    against = {"bytes": _times(dense["bytes"] / size, "smaller", "larger")}
    if "latency_ms" in dense:
        told = is_faster(speeds := speeds_in(summary)) is not None
        against["latency_ms"] = _times(speeds["speedup"], "faster", "slower") if told else "no faster"
    shown = {
        "latency_ms": "file" not in summary or was_run(summary),
        "sparsity": any(layer["masked"] for layer in summary.get("layers", ())),
        "macs": compressed.get("macs") != dense.get("macs"),
    }
    return _score_rows(summary) + [
        (label, *(form.format(stage[key]) if key in stage else "" for stage in stages), against.get(key, ""))
        for key, (label, form) in _ROWS.items()
        if shown.get(key, True) and any(key in stage for stage in stages)
    ]


def show_summary(summary: Summary, folder: Path | None = None) -> None:
    show_table(HEADINGS, summary_rows(summary))
    if "file" in summary:  # which a stored summary may lack
        _show_notes(summary)
        if folder is not None:
            _how_to_call(summary, folder / summary["file"]["name"])


def _show_notes(summary: Summary) -> None:
    exported = summary["exported"]
    if "drop_low" in exported:
        metric = metric_in(summary)
        ends = sorted(-metric.sign * exported[key] for key in ("drop_low", "drop_high"))
        low, high = (metric.shown_points(end, "+") for end in ends)
        say(f"The 95% interval of the change in the score is {low} to {high} points.")
    elif "drop" in exported:
        say("The test samples are too few for an interval of the change in the score.")
    show_kernels(summary.get("kernels", []), exported)
    for note in target_in(summary).notes(summary):
        say(note)
    if "score" not in exported:
        say("The test images have no labels, so the file is only compared with the dense model.")
    coverage = summary["coverage"]
    say(
        f"Of the model's {coverage['weights']:,} weights, {coverage['pruned']:.1%} are in pruned layers, "
        f"{coverage['quantized']:.1%} are quantized and {coverage['zeros']:.1%} are zero."
    )
    by_reason: dict[tuple[str, str], list[str]] = {}
    for entry in (*summary["skipped"], *summary["remarks"]):
        label = f"Skipped ({entry['method']})" if entry in summary["skipped"] else "Note on"
        by_reason.setdefault((label, entry["reason"]), []).append(entry["name"])
    for (label, reason), names in by_reason.items():
        say(f"{label} {name_some(names, 4)}: {reason}")


def show_kernels(kernels: Sequence[KernelRow], figures: Figures) -> None:
    """Which layers got which kernel, and what 2:4 added."""
    for kernel in dict.fromkeys(row["kernel"] for row in kernels):
        names = [row["name"] for row in kernels if row["kernel"] == kernel]
        say(f"Kernel {kernel}, for {len(names)} of {len(kernels)} layers: {name_some(names, 4)}")
    if (gain := figures.get("sparsity_speedup")) is not None:
        say(
            f"The 2:4 kernels make the file's matrix products {gain:.2f}x faster."
            if gain > NOISE
            else "The 2:4 kernels add no speed here."
        )
