"""What the terminal says of an ONNX file. Nothing here loads torch."""

from paring.plugins.registry import target_in
from paring.records.summaries import Summary, is_faster, speeds_in


def feed_of(summary: Summary) -> str:
    """Return the dict of a file's inputs, as Python."""
    return "{" + ", ".join(f"{name!r}: x{index or ''}" for index, name in enumerate(summary["file"]["inputs"])) + "}"


def _load_costs(summary: Summary) -> str | None:
    """Return what loading the file and its packed twin takes, if that was measured."""
    exported = summary["exported"]
    file = summary["file"]
    names = {"": target_in(summary).file_name, "packed_": file.get("smallest")}
    costs = [
        f"{name} takes {exported[f'{prefix}load_bytes'] / 1e6:,.0f} MB and {exported[f'{prefix}load_ms']:,.0f} ms"
        for prefix, name in names.items()
        if f"{prefix}load_bytes" in exported
    ]
    if not costs:
        return None
    passed_over = file.get("smallest", file["name"]) != file["name"]
    advice = f" export.smallest=true ships that one, of {exported['packed_bytes']:,} bytes." if passed_over else ""
    return f"To load, {'; '.join(costs)}.{advice}"


def _time_advice(summary: Summary) -> str | None:
    """Return where zeros or bits buy no time, and what would."""
    layers = summary["layers"]
    exported = summary["exported"]
    quant = summary["config"]["quant"]
    bits = {layer["weight_bits"] for layer in layers} - {32}
    faster = is_faster(speeds_in(summary))
    idle = []
    if any(layer["masked"] for layer in layers):
        idle.append("zeros")
    if faster and min(bits, default=8) < 7:
        idle.append("bits below 8")
    if bits and not faster:
        idle.append("fewer bits")
    if not idle:
        return None
    shrunk = summary["compressed"]["macs"] < summary["dense"]["macs"]
    cures = ["a lower shrink.macs" if shrunk else "shrink=channels"]
    if not bits:
        cures.append("quant=ptq")
    elif exported["float_layers"] > exported["integer_layers"]:
        cures.append("integer kernels (quant.activation_bits=8, symmetric weights without groups, folded norms)")
    elif max(bits) == 8 and quant["weight_bits"] == 8 == quant["activation_bits"] and not faster:
        cures.append("quant.weight_bits=7")
    where = summary["file"]["measured_in"]
    return f"Here {' and '.join(idle)} buy no time in {where}, only bytes. For speed, use {' or '.join(cures)}."


def notes_on_kernels(summary: Summary) -> list[str]:
    """Return how the runtime runs the file, and what that costs."""
    integers = summary["exported"]["integer_layers"]
    floats = summary["exported"]["float_layers"]
    layers = f"{summary['file']['measured_in']} runs {integers} layers on integers and {floats} on floats."
    return [note for note in (layers, _load_costs(summary), _time_advice(summary)) if note]
