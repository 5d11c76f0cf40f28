"""What a finished run says: its figures against dense, what they mean, and which file to ship.

The run's table has a column for each stage: the dense model from before compression, the compressed model in PyTorch,
and the exported file. A stage's "figures" are its measurements by name.
"""

import shlex
from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path

from paring.errors import name_some
from paring.plugins.registry import measured_in_own_runtime, target_in
from paring.records.metrics import metric_in
from paring.records.summaries import (
    STAGES,
    TIMING_NOISE,
    Figures,
    KernelRow,
    LayerRow,
    Summary,
    shipped_bytes,
    speeds_in,
)
from paring.reports.curves import grouped
from paring.reports.labels import ratio_in_words, short_label, speed_in_words
from paring.reports.templating import paragraphs, render
from paring.reports.terminal import say, show_table

Cells = tuple[str, ...]
HEADINGS = ("", "Dense", "Compressed", "Exported", "Against dense")
# The scores that get a row below the run's own metric if the run has them, with their labels and formats.
_OTHER_SCORES = {
    "cosine": ("Cosine to dense", "{:.4f}"),
    "auc": ("ROC AUC", "{:.2%}"),
    "map_small": ("mAP, small objects", "{:.2%}"),
    "map_medium": ("mAP, medium objects", "{:.2%}"),
    "map_large": ("mAP, large objects", "{:.2%}"),
}
# For the key of each figure, the label of its row and the format of its numbers.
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


def _row(label: str, stages: Sequence[Figures], key: str, as_text: Callable[[float], str], against: str = "") -> Cells:
    """Return a row with the figure `key` of each stage that has it, and the comparison `against` dense.

    The stages are the dense model, the compressed model and the exported file.
    """
    return label, *(as_text(stage[key]) if key in stage else "" for stage in stages), against


def _score_rows(summary: Summary) -> list[Cells]:
    """Return the rows of the scores. If the test split had no labels, they say how close the file is to dense."""
    metric = metric_in(summary)
    stages = [summary[stage] for stage in STAGES]
    dense, _, exported = stages

    def exported_only(label: str, key: str, format_spec: str = ".4f") -> Cells:
        return label, "", "", format(exported[key], format_spec), ""

    if metric.name not in exported:
        label = "Same class as dense" if "classes" in summary else "Close to dense"
        return [exported_only(label, "dense_agreement", ".2%"), exported_only("Divergence from dense", "divergence")]
    label = f"Test {metric.title}"
    others = [
        _row(title, stages, key, form.format)
        for key, (title, form) in _OTHER_SCORES.items()
        if key in exported and key != metric.name
    ]
    if metric.name == "perplexity":
        others = [exported_only("KL from dense", "divergence")]
    elif not others and "snr" in exported:
        # Only a task that imitates the dense model has an SNR. Its score is itself a comparison with that model.
        label = metric.heading
        if metric.name == "top_class":
            others = [exported_only("KL from dense", "divergence")]
        else:
            others = [exported_only("Signal to noise (dB)", "snr", ".1f")]
    change = metric.shown_points(metric.points * (exported[metric.name] - dense[metric.name]), "+")
    return [_row(label, stages, metric.name, metric.shown, f"{change} points"), *others]


def summary_rows(summary: Summary) -> list[Cells]:
    """Return the rows of a run's table: score, size and speed, and sparsity and MACs if a method changed them."""
    dense, compressed, exported = (summary[stage] for stage in STAGES)
    size = shipped_bytes(summary)
    stages = dense, compressed, {**exported, "bytes": size}
    against = {"bytes": ratio_in_words(dense["bytes"] / size, "smaller", "larger", digits=2)}
    if "latency_ms" in dense:
        against["latency_ms"] = speed_in_words(speeds_in(summary), digits=2)
    hidden = set()
    if "file" in summary and not measured_in_own_runtime(summary):  # the target's own runtime has not run the file here
        hidden.add("latency_ms")
    if not any(layer["masked"] for layer in summary.get("layers", ())):  # no mask has pruned any weight
        hidden.add("sparsity")
    if compressed.get("macs") == dense.get("macs"):
        hidden.add("macs")
    return _score_rows(summary) + [
        _row(label, stages, key, form.format, against.get(key, ""))
        for key, (label, form) in _ROWS.items()
        if key not in hidden and any(key in stage for stage in stages)
    ]


def headline_of(summary: Summary) -> str:
    """Return a sentence with the run's methods, what its file gains over the dense one, and its score."""
    dense, exported = summary["dense"], summary["exported"]
    gains = ratio_in_words(dense["bytes"] / shipped_bytes(summary), "smaller", "larger")
    if "latency_ms" in dense and ("file" not in summary or measured_in_own_runtime(summary)):
        gains += f" and {speed_in_words(speeds_in(summary))}"
    opening = f"{short_label(summary.get('config', {}))}: {gains}"
    metric = metric_in(summary)
    if metric.name not in exported:  # the test split had no labels
        return f"{opening}."
    before, after = metric.shown(dense[metric.name]), metric.shown(exported[metric.name])
    if before == after:
        return f"{opening}. {metric.heading} stays at {before}."
    return f"{opening}. {metric.heading} goes from {before} to {after}."


def interval_of_change(summary: Summary) -> str | None:
    """Return the 95% interval of the change in the score, such as "-0.25 to +0.85 points", if the run has one."""
    exported = summary["exported"]
    if "drop_low" not in exported:
        return None
    metric = metric_in(summary)
    low, high = sorted(-metric.sign * exported[end] for end in ("drop_low", "drop_high"))
    return f"{metric.shown_points(low, '+')} to {metric.shown_points(high, '+')} points"


def causes_of_change(summary: Summary) -> str:
    """Return two sentences that say how much compressing the model, and then exporting it, has changed the score."""
    metric = metric_in(summary)
    dense, compressed, exported = (summary[stage][metric.name] for stage in STAGES)

    def effect(before: float, after: float, subject: str) -> str:
        if metric.shown(before) == metric.shown(after):
            return f"leaves {subject} at {metric.shown(after)}"
        return f"changes {subject} by {metric.shown_points(metric.points * (after - before), '+')} points"

    return (
        f"Compressing the model {effect(dense, compressed, f'its {metric.title}')}. "
        f"Exporting it then {effect(compressed, exported, 'that score')}."
    )


def layer_kinds(layers: Sequence[LayerRow]) -> list[Cells]:
    """Return a row for each way in which layers are compressed, with the most weights first.

    It has the number of such layers, their share of the weights, the formats of their weights and of their inputs, and
    how they are pruned.
    """

    def in_words(bits: int) -> str:
        return "float" if bits == 32 else f"{bits} bits"

    def kind_of(layer: LayerRow) -> Cells:
        pruning = (layer["pattern"] or "yes") if layer["masked"] else "no"
        return layer.get("format") or in_words(layer["weight_bits"]), in_words(layer["activation_bits"]), pruning

    by_kind = grouped(layers, kind_of)
    weights = {kind: sum(layer["weights"] for layer in members) for kind, members in by_kind.items()}
    total = max(sum(weights.values()), 1)
    kinds = sorted(weights, key=weights.__getitem__, reverse=True)
    return [(str(len(by_kind[kind])), f"{weights[kind] / total:.1%}", *kind) for kind in kinds]


def show_summary(summary: Summary, folder: Path | None = None) -> None:
    """Print a run's table and its notes. With its `folder`, also say which file to ship."""
    show_table(HEADINGS, summary_rows(summary))
    if "file" not in summary:  # a summary of an earlier release may lack it
        return
    target = target_in(summary)
    _show_prose(
        "run_notes.txt.jinja",
        interval=interval_of_change(summary),
        figures=summary["exported"],
        kernels=summary.get("kernels", []),
        target_notes=target.notes(summary),
        coverage=summary["coverage"],
        skipped=grouped(summary["skipped"], itemgetter("method", "reason")),
        remarks=grouped(summary["remarks"], itemgetter("reason")),
    )
    if folder is not None:
        path = folder / summary["file"]["name"]
        quoted_path = shlex.quote(str(path))
        usage = render(
            "paring.reports", "usage.txt.jinja", summary=summary, target=target, path=path, quoted_path=quoted_path
        )
        say(usage.rstrip())


def show_kernels(kernels: Sequence[KernelRow], figures: Figures) -> None:
    """Say which layers got which kernel, and how much speed the kernels for 2:4 sparsity added."""
    _show_prose("kernels.txt.jinja", kernels=kernels, figures=figures)


def _show_prose(template: str, **values: object) -> None:
    """Fill in a template and print its paragraphs. Each template may also use `name_some` and `noise`."""
    for paragraph in paragraphs(template, name_some=name_some, noise=TIMING_NOISE, **values):
        say(paragraph)
