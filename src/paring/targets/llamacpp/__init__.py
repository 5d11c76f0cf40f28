"""Registering `target=llamacpp`, whose one GGUF file runs in llama.cpp and in Ollama.

A GGML type, such as q4_k, is one of the formats in which such a file stores quantized weights. A `Summary` is the
record of a finished run.
"""

import shlex
from pathlib import Path

from paring.config.plugins import one_shot_obstacle
from paring.config.schema import Config
from paring.errors import ParingError
from paring.plugins.needs import IdleKeys
from paring.plugins.registry import measured_in_own_runtime, register
from paring.plugins.target import Target
from paring.records.summaries import Summary
from paring.targets.llamacpp.standalone import load
from paring.targets.weights.limits import has_groups, rounds_inputs, unused_keys

_GGML_TYPES = ("q8_0", "q6_k", "q5_k", "q5_0", "q4_k", "q4_0", "iq4_nl", "q3_k", "q2_k")


def _check(config: Config) -> None:
    """Refuse the settings that a GGUF file cannot follow."""
    if rounds_inputs(config):
        raise ParingError("llama.cpp rounds activations by itself; leave quant.activation_bits out")
    if has_groups(config):
        raise ParingError(
            "a GGML type has its own groups; choose quant.format, and leave quant.group_size and quant.symmetric out"
        )
    # A run "in one shot" rounds the model block by block, without training. `cause` is a setting that rules it out.
    if cause := one_shot_obstacle(config):
        raise ParingError(
            f"target=llamacpp is written in one shot, so it cannot take {cause}. Run that with target=cpu and "
            "quant=none, and give its model/ as model.name here"
        )


def _unused(config: Config) -> IdleKeys:
    """Yield the keys that have no effect on this target, with the reason."""
    yield from unused_keys(config)
    yield ("blocks.also",), "a GGUF file's embedding and head are compressed in any case; see quant.exclude"
    if config.quant.format in _GGML_TYPES and config.quant.weight_bits != 8:  # 8 is a language model's default
        yield ("quant.weight_bits",), "quant.format has its own bits"


def _usage(summary: Summary, path: Path) -> list[str]:
    """Return the shell commands that run the file, in llama.cpp and in Ollama."""
    modelfile = shlex.quote(str(path.with_name("Modelfile")))
    return [f"llama-cli -m {shlex.quote(str(path))}", f"ollama create paring -f {modelfile} && ollama run paring"]


def _notes(summary: Summary) -> list[str]:
    """Return the terminal's notes on how the file was scored and timed."""
    # A window is one of the stretches of tokens into which the text is cut. llama.cpp scores only its second half.
    source = "llama.cpp" if measured_in_own_runtime(summary) else "the file's dequantized weights"
    timed = "Latency is for one generated token." if "latency_ms" in summary["exported"] else "The file was not timed."
    notes = [f"The scores are from {source}, on each window's second half. Dense is the 16-bit file. {timed}"]
    if summary["coverage"]["pruned"]:
        notes.append("llama.cpp stores and multiplies zeros as it does other weights.")
    return notes


def _for_ollama(summary: Summary) -> dict[str, list[str]]:
    """Return the text for two files, by their names: Ollama's Modelfile, and the README's section on using it."""
    section = ["## With Ollama", "    ollama create paring -f Modelfile && ollama run paring"]
    return {"Modelfile": [f"FROM ./{summary['file']['name']}"], "README.md": section}


register(
    Target(
        name="llamacpp",
        title="llama.cpp",
        backend=f"{__name__}.backend.LlamaCppBackend",
        file_name="model.gguf",
        requires="a llama.cpp of 2026",
        packages=(),
        script=(load,),  # the functions that are copied into a run's `predict.py`
        other_files=("tokenizer*.json",),
        formats=("int", *_GGML_TYPES),
        supports=("language model",),
        holds_graph=False,  # the file holds no graph, since the runtime has its own code for the model
        implies=("data=text",),  # the settings that come with this target, unless the user sets them
        check=_check,
        unused=_unused,
        usage=_usage,
        notes=_notes,
        documents=_for_ollama,
    )
)
