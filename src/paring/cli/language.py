"""`paring eval` and `paring predict` for a language model's folder."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch

from paring.errors import ParingError, name_some
from paring.plugins.runtimes import RUNTIMES
from paring.recipes.composition import Request, config_for
from paring.records.summaries import MODEL_FOLDER
from paring.reports.terminal import say
from paring.run.language.inference import ShippedModel
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import key_of
from paring.system.files import read_mapping

_KEYS = ("data.test", "data.sequence_length", "data.test_windows", "threads")


def language_folder(source: Path) -> Path | None:
    """Return the language model that a run ships, or `source` itself if it is one."""
    if (summary := RunFolder(source := source.expanduser()).summary).is_file():
        name = read_mapping(summary).get("file", {}).get("name")
        return source / name if name in (MODEL_FOLDER, RUNTIMES["llamacpp"].file_name) else None
    if source.suffix.lower() == ".gguf":
        return source
    return source if (source / "config.json").is_file() and not (source / "model.onnx").exists() else None


def eval_language(folder: Path, overrides: Sequence[str], *, as_json: bool) -> None:
    words = [word.replace("data.root=", "data.test=", 1) for word in overrides if word != "data=text"]
    if (others := [word for word in words if key_of(word) not in _KEYS]) or _KEYS[0] not in map(key_of, words):
        got = f"; it got {name_some(others)}" * bool(others)
        raise ParingError(
            f"for a language model, paring eval needs data.test=FILE, and takes {name_some(_KEYS[1:])}{got}"
        )
    config = config_for(Request("train", ["model=hf", "model.name=none", "data=text", "data.train=none", *words]))
    data = config["data"]
    torch.set_num_threads(config["threads"] or torch.get_num_threads())
    model = ShippedModel(folder)
    runtime = "transformers" if model.programs is None else RUNTIMES["llamacpp"].title
    scores = model.score(Path(data["test"]), data["sequence_length"], data["test_windows"], Path(config["cache_dir"]))
    if as_json:
        found = {"score": scores["perplexity"], "metric": "perplexity", "samples": scores["samples"]}
        print(json.dumps({**found, "file": str(folder), "measured_in": runtime}))
    else:
        say(f"Perplexity {scores['perplexity']:.4g} on {scores['samples']:,} windows: {folder} in {runtime}")


def continue_prompts(folder: Path, prompts: Sequence[str], tokens: int, *, as_json: bool) -> None:
    if tokens < 1:
        raise ParingError(f"--tokens {tokens} must be at least 1")
    model = ShippedModel(folder)
    for answer in (model.continued(prompt, tokens) for prompt in prompts):
        if as_json:
            print(json.dumps(answer), flush=True)
        else:
            say(answer["input"] + "\n" * bool(model.tokenizer.chat_template) + answer["label"])
