"""Registers the target that exports a language model as a folder, which `transformers` and vLLM load."""

import shlex
from pathlib import Path

from paring.config.plugins import bit_width_sections, one_shot_obstacle
from paring.config.schema import Config
from paring.errors import ParingError
from paring.plugins.registry import register
from paring.plugins.target import Target
from paring.records.summaries import Summary
from paring.targets.transformers.standalone import load
from paring.targets.weights.limits import has_groups, rounds_inputs, unused_keys


def _check(config: Config) -> None:
    """Refuse rounded activations and FP8, unless they are in the one scheme that the folder can describe.

    That scheme rounds in one shot, without training. It has 8 bits everywhere, and no groups or zero points.
    """
    if not rounds_inputs(config) and config.quant.format != "fp8":
        return
    # A missing key passes as 8.
    bit_widths = [
        entry.get(key, 8) for entry in bit_width_sections(config) for key in ("weight_bits", "activation_bits")
    ]
    if one_shot_obstacle(config) or has_groups(config) or config.quant.size_budget or set(bit_widths) != {8}:
        raise ParingError(
            "a language model's activations stay float, but for quant=ptq with 8 bits for weights and activations "
            "alike, and one symmetric scale for each output"
        )


def _usage(summary: Summary, path: Path) -> list[str]:
    return [
        f"paring predict {shlex.quote(str(path))} PROMPT",
        f"transformers.AutoModelForCausalLM.from_pretrained({str(path)!r})",
    ]


def _notes(summary: Summary) -> list[str]:
    """Return what the terminal says about a finished run.

    The summary's "coverage" has the shares of the weights that are quantized and that are pruned.
    """
    notes = ["The score is of model/, loaded afresh by transformers."]
    if summary["coverage"]["quantized"]:
        notes.append(
            "Narrow weights buy memory, where the runtime keeps them packed as vLLM does, and no speed on a CPU."
        )
    elif summary["coverage"]["pruned"]:
        notes.append("Zeros are stored as they are, so they buy no bytes here, and no speed on a CPU.")
    return notes


register(
    Target(
        name="transformers",
        title="transformers",
        backend=f"{__name__}.backend.FolderBackend",
        file_name="model",
        requires="transformers 5",
        packages=("torch", "transformers", "compressed-tensors"),
        script=(load,),  # the functions that are copied into a run's `predict.py`
        other_files=("model/*",),
        formats=("int", "fp8"),
        supports=("language model", "whole model"),
        holds_graph=False,  # the runtime has its own code for the model, so the folder holds no graph
        implies=("data=text",),  # the settings that choosing this target also sets
        defaults=lambda config: {"search.goal": "size"},
        check=_check,
        unused=unused_keys,  # lists the config's keys that have no effect here
        usage=_usage,  # the lines that show the user how to run the folder
        notes=_notes,
    )
)
