"""Wording the terminal's notes on an ONNX file, from the `Summary` of a finished run. Nothing here loads torch."""

from paring.plugins.registry import target_in
from paring.records.summaries import Summary, is_faster, speeds_in
from paring.reports.templating import render


def feed_of(summary: Summary) -> str:
    """Return the Python source of a dict that feeds a file's inputs, such as `{'input': x, 'mask': x1}`."""
    entries = ", ".join(f"{name!r}: x{index or ''}" for index, name in enumerate(summary["file"]["inputs"]))
    return "{" + entries + "}"


def _time_advice(summary: Summary) -> str:
    """Return advice on what would make the file faster, if its zeros or its fewer bits save only bytes."""
    layers = summary["layers"]
    exported = summary["exported"]
    quant = summary["config"]["quant"]
    bits = {layer["weight_bits"] for layer in layers} - {32}  # the bit widths of the quantized layers
    beats_dense = is_faster(speeds_in(summary))  # the "dense" model is the uncompressed one
    useless = []  # the kinds of compression in this file that save no time
    if any(layer["masked"] for layer in layers):
        useless.append("zeros")
    # Weights have 7 bits by default, and that width gets no remark.
    if beats_dense and min(bits, default=8) < 7:
        useless.append("bits below 8")
    if bits and not beats_dense:
        useless.append("fewer bits")
    if not useless:
        return ""
    shrunk = summary["compressed"]["macs"] < summary["dense"]["macs"]
    cures = ["a lower shrink.macs" if shrunk else "shrink=channels"]
    if not bits:
        cures.append("quant=ptq")
    elif exported["float_layers"] > exported["integer_layers"]:
        cures.append("integer kernels (quant.activation_bits=8, symmetric weights without groups, folded norms)")
    elif max(bits) == 8 and quant["weight_bits"] == 8 and quant["activation_bits"] == 8 and not beats_dense:
        cures.append("quant.weight_bits=7")  # the default width, which can be stored signed for the faster kernels
    runtime = summary["file"]["measured_in"]
    return f"Here {' and '.join(useless)} buy no time in {runtime}, only bytes. For speed, use {' or '.join(cures)}."


def notes_on_kernels(summary: Summary) -> list[str]:
    """Return the lines that tell the user which kernels run the file, and what would make it faster."""
    notes = render(
        __package__, "notes.txt.jinja", summary=summary, target=target_in(summary), advice=_time_advice(summary)
    )
    return notes.splitlines()
