"""What the terminal says of an ONNX file. Nothing here loads torch."""

from paring.plugins.registry import target_in
from paring.records.summaries import Summary, is_faster, speeds_in


def feed_of(summary: Summary) -> str:
    """Return the Python source of a dict that feeds a file's inputs, such as `{'input': x}`."""
    return "{" + ", ".join(f"{name!r}: x{index or ''}" for index, name in enumerate(summary["file"]["inputs"])) + "}"


def _load_costs(summary: Summary) -> str | None:
    """Return a sentence on the memory and time that loading the file and its packed copy takes, if measured."""
    exported = summary["exported"]
    file = summary["file"]
    # Each file's name, under the prefix that its figures have in the summary.
    names = {"": target_in(summary).file_name, "packed_": file.get("smallest")}
    costs = [
        f"{name} takes {exported[f'{prefix}load_bytes'] / 1e6:,.0f} MB and {exported[f'{prefix}load_ms']:,.0f} ms"
        for prefix, name in names.items()
        if f"{prefix}load_bytes" in exported
    ]
    if not costs:
        return None
    ships_larger = file.get("smallest", file["name"]) != file["name"]
    advice = f" export.smallest=true ships that one, of {exported['packed_bytes']:,} bytes." if ships_larger else ""
    return f"To load, {'; '.join(costs)}.{advice}"


def _time_advice(summary: Summary) -> str | None:
    """Return advice on what would make the file faster, if its zeros or its fewer bits save only bytes."""
    layers = summary["layers"]
    exported = summary["exported"]
    quant = summary["config"]["quant"]
    bits = {layer["weight_bits"] for layer in layers} - {32}
    faster = is_faster(speeds_in(summary))
    useless = []
    if any(layer["masked"] for layer in layers):
        useless.append("zeros")
    if faster and min(bits, default=8) < 7:
        useless.append("bits below 8")
    if bits and not faster:
        useless.append("fewer bits")
    if not useless:
        return None
    shrunk = summary["compressed"]["macs"] < summary["dense"]["macs"]
    cures = ["a lower shrink.macs" if shrunk else "shrink=channels"]
    if not bits:
        cures.append("quant=ptq")
    elif exported["float_layers"] > exported["integer_layers"]:
        cures.append("integer kernels (quant.activation_bits=8, symmetric weights without groups, folded norms)")
    elif max(bits) == 8 and quant["weight_bits"] == 8 == quant["activation_bits"] and not faster:
        cures.append("quant.weight_bits=7")
    runtime = summary["file"]["measured_in"]
    return f"Here {' and '.join(useless)} buy no time in {runtime}, only bytes. For speed, use {' or '.join(cures)}."


def notes_on_kernels(summary: Summary) -> list[str]:
    """Return how the runtime runs the file, and what that costs."""
    integers = summary["exported"]["integer_layers"]
    floats = summary["exported"]["float_layers"]
    layers = f"{summary['file']['measured_in']} runs {integers} layers on integers and {floats} on floats."
    return [note for note in (layers, _load_costs(summary), _time_advice(summary)) if note]
