"""What a finished run says: its figures against dense, what they mean, and which file to ship."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from paring.errors import name_some
from paring.plugins.runtimes import RUNTIMES
from paring.records.metrics import metric_in
from paring.records.summaries import MODEL_FOLDER, NOISE, STAGES, Figures, KernelRow, Summary, is_faster, shipped_bytes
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


def _was_run(summary: Summary) -> bool:
    return summary["file"]["measured_in"] == RUNTIMES[summary["file"]["target"]].title


def _speeds(summary: Summary) -> Figures:
    return {"speedup": summary["dense"]["latency_ms"] / summary["exported"]["latency_ms"], **summary["exported"]}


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


def _show_load_costs(summary: Summary) -> None:
    exported, file = summary["exported"], summary["file"]
    names = {"": RUNTIMES[file["target"]].file_name, "packed_": file.get("smallest")}
    if costs := [
        f"{name} takes {exported[f'{prefix}load_bytes'] / 1e6:,.0f} MB and {exported[f'{prefix}load_ms']:,.0f} ms"
        for prefix, name in names.items()
        if f"{prefix}load_bytes" in exported
    ]:
        passed_over = file.get("smallest", file["name"]) != file["name"]
        advice = f" export.smallest=true ships that one, of {exported['packed_bytes']:,} bytes." if passed_over else ""
        say(f"To load, {'; '.join(costs)}.{advice}")


def _trtexec(summary: Summary, name: str) -> str:
    """A dynamic axis needs its least, usual and largest size."""
    file, batch = summary["file"], summary["config"]["export"]["latency_batch"]

    def shapes(samples: int, size: Callable[[int, int], int]) -> str:
        described = []
        for key, shape in file["inputs"].items():
            largest = {int(axis) % len(shape): most for axis, most in file.get("axes", {}).get(key, {}).items()}
            sizes = [size(n, largest[axis] or n) if axis in largest else n for axis, n in enumerate(shape)]
            if sizes:  # a scalar has no shape to give
                described.append(f"{key}:{'x'.join(map(str, [samples if sizes[0] == 1 else sizes[0], *sizes[1:]]))}")
        return shlex.quote(",".join(described))

    least = shapes(1, lambda usual, most: 1 if most > usual else usual)
    usual, most = shapes(batch, lambda usual, most: usual), shapes(max(batch, 32), lambda usual, most: most)
    sparse = " --sparsity=enable" if any(layer["pattern"] == "2:4" for layer in summary["layers"]) else ""
    return f"trtexec --onnx={name} --stronglyTyped{sparse} --minShapes={least} --optShapes={usual} --maxShapes={most}"


def time_advice(summary: Summary) -> str | None:
    """Where zeros or bits buy no time on the target: that, and what would."""
    layers, exported, config = summary["layers"], summary["exported"], summary["config"]
    bits = {layer["weight_bits"] for layer in layers} - {32}
    if RUNTIMES[summary["file"]["target"]].products_only:
        return None
    if RUNTIMES[summary["file"]["target"]].generates:
        return (
            "llama.cpp stores and multiplies zeros as it does other weights." if summary["coverage"]["pruned"] else None
        )
    if "latency_ms" not in exported:
        if bits:
            return "Narrow weights buy memory, where the runtime keeps them packed as vLLM does, and no speed on a CPU."
        return "Zeros are stored as they are, so they buy no bytes here, and no speed on a CPU." * bool(
            summary["coverage"]["pruned"]
        )
    faster = is_faster(_speeds(summary))
    idle = ["zeros"] * any(layer["masked"] for layer in layers)
    idle += ["bits below 8"] if faster and min(bits, default=8) < 7 else ["fewer bits"] * (bool(bits) and not faster)
    if not idle or not _was_run(summary):
        return None
    shrunk = summary["compressed"]["macs"] < summary["dense"]["macs"]
    cures = ["a lower shrink.macs" if shrunk else "shrink=channels"]
    if not bits:
        cures.append("quant=ptq")
    elif exported["float_layers"] > exported["integer_layers"]:
        cures.append("integer kernels (quant.activation_bits=8, symmetric weights without groups, folded norms)")
    elif max(bits) == 8 and config["quant"]["weight_bits"] == 8 == config["quant"]["activation_bits"] and not faster:
        cures.append("quant.weight_bits=7")
    where = summary["file"]["measured_in"]
    return f"Here {' and '.join(idle)} buy no time in {where}, only bytes. For speed, use {' or '.join(cures)}."


def cuda_call(summary: Summary, name: str) -> list[str]:
    """Return the lines of Python that run `model.pt2` as it is timed. They need torch alone."""
    file = summary["file"]
    program = f"torch.export.load({name!r})"
    if not _was_run(summary):
        program = f"move_to_device_pass({program}, 'cuda')"
    inputs = [f"x{index or ''}" for index in range(len(file["inputs"]))]
    call = f"model({', '.join(inputs)})"
    lines = [] if _was_run(summary) else ["from torch.export.passes import move_to_device_pass"]
    lines += [f"model = torch.compile({program}.module(), dynamic=False)", "torch.set_grad_enabled(False)"]
    if "graph_shapes" not in file:
        return [*lines, f"y = {call}"]
    for x, shape, dtype in zip(inputs, file["graph_shapes"], file["types"].values(), strict=True):
        lines.append(f"{x} = torch.ones({shape}, dtype=torch.{dtype}, device='cuda')")
    return [
        *lines,
        f"for _ in range(3): {call}",
        "graph = torch.cuda.CUDAGraph()",
        f"with torch.cuda.graph(graph): y = {call}",
        f"graph.replay()  # for each batch, copy it into {' and '.join(inputs)}, replay, and read y",
    ]


def _how_to_call(summary: Summary, path: Path) -> None:
    file, quoted = summary["file"], shlex.quote(str(path))
    feed = "{" + ", ".join(f"{name!r}: x{index or ''}" for index, name in enumerate(file["inputs"])) + "}"
    calls = {
        "cpu": f"onnxruntime.InferenceSession({path.name!r}).run(None, {feed})",
        "openvino": f"openvino.compile_model({path.name!r}, 'CPU', {{'INFERENCE_PRECISION_HINT': 'f32'}})({feed})",
        "tensorrt": _trtexec(summary, path.name),
        "cuda": "\n  ".join(cuda_call(summary, path.name)),
    }
    if objections := summary.get("objections"):
        say(f"Not worth shipping: {'; '.join(objections)}. It is in {path}")
    else:
        share = summary["coverage"]["compressed"]
        say(f"Ship {path}" + (f", in which only {share:.0%} of the weights are compressed" if 0 < share < 0.5 else ""))
    if RUNTIMES[file["target"]].generates:
        say(f"  llama-cli -m {quoted}")
        say(f"  ollama create paring -f {shlex.quote(str(path.with_name('Modelfile')))} && ollama run paring")
    if objections or RUNTIMES[file["target"]].generates:
        return
    if file["name"] == MODEL_FOLDER:
        say(f"  paring predict {quoted} PROMPT")
        say(f"  transformers.AutoModelForCausalLM.from_pretrained({str(path)!r})")
        return
    if "center_crop" in summary["preprocessing"]:
        say(f"  paring predict {quoted} IMAGE")
    if "tokenizer" in summary["preprocessing"] and "sequence_length" not in summary["preprocessing"]:
        say(f"  paring predict {quoted} TEXT")
    if "graph_shapes" in file:
        say(f"  {calls[file['target']]}")
        return
    if "tokenizer" in summary["preprocessing"]:
        say(f"  {calls[file['target']]}  # any batch size and length, from the tokenizer beside it")
        return
    shapes = " and ".join(map(str, file["inputs"].values()))
    prepared = ", prepared as the file's metadata says" * ("center_crop" in summary["preprocessing"])
    say(f"  {calls[file['target']]}  # one sample is {shapes}{prepared}")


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
        told = is_faster(speeds := _speeds(summary)) is not None
        against["latency_ms"] = _times(speeds["speedup"], "faster", "slower") if told else "no faster"
    shown = {
        "latency_ms": "file" not in summary or _was_run(summary),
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
    exported, file = summary["exported"], summary["file"]
    if "drop_low" in exported:
        metric = metric_in(summary)
        ends = sorted(-metric.sign * exported[key] for key in ("drop_low", "drop_high"))
        low, high = (metric.shown_points(end, "+") for end in ends)
        say(f"The 95% interval of the change in the score is {low} to {high} points.")
    elif "drop" in exported:
        say("The test samples are too few for an interval of the change in the score.")
    if file["name"] == MODEL_FOLDER:
        say(f"The score is of {MODEL_FOLDER}/, loaded afresh by {file['measured_in']}.")
    elif RUNTIMES[file["target"]].generates:
        source = file["measured_in"] if _was_run(summary) else "the file's dequantized weights"
        timed = "Latency is for one generated token." if "latency_ms" in exported else "The file was not timed."
        say(f"The scores are from {source}, on each window's second half. Dense is the 16-bit file. {timed}")
    elif RUNTIMES[file["target"]].products_only:
        show_kernels(summary["kernels"], exported)
        baseline = "The dense model is in bfloat16, and was compiled and timed in the same way."
        say(baseline if _was_run(summary) else f"Nothing was timed. The scores are from {file['measured_in']}.")
    elif _was_run(summary):
        integers, floats = exported["integer_layers"], exported["float_layers"]
        say(f"{file['measured_in']} runs {integers} layers on integers and {floats} on floats.")
    else:
        say(
            f"{RUNTIMES[file['target']].title} was not run. The graph keeps its rules; the scores are from "
            f"{file['measured_in']}, and so are the times in summary.json, which say nothing of a GPU."
        )
    _show_load_costs(summary)
    if advice := time_advice(summary):
        say(advice)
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
