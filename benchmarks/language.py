"""One-shot 4-bit and 2:4 language models, beside the papers' methods; and memory against depth.

Finished runs in --out are reused. python benchmarks/language.py --text wikitext-2-raw --peers peers/bin/python
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from publishing import PAGE, publish, show
from safetensors.torch import save_file

from paring.recipes.composition import Request, config_for
from paring.reports.terminal import Bars
from paring.tasks.causal_lm.text_windows import TextWindows
from paring.tasks.choice import load_data

MODELS = {"SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M", "GPT-2": "openai-community/gpt2"}
JOB = "model=hf data=text data.train={text}/wiki.valid.raw data.test={text}/wiki.test.raw logger=none"
WINDOWS = "data.sequence_length=512 data.test_windows=16 calibration.samples=16"
NARROW = "quant=ptq quant.weight_bits=4 quant.group_size=64 quant.symmetric=false"
METHODS = {
    "gptq": ("4 bits, GPTQ", f"{NARROW} quant.rounding=gptq"),
    "ptq": ("4 bits, Paring", NARROW),
    "sparsegpt": ("2:4, SparseGPT", "prune=obs blocks.solver=sparsegpt"),
    "obs": ("2:4, Paring", "prune=obs"),
}
PEERS = {
    "gptq": "4 bits, llm-compressor's GPTQ",
    "awq": "4 bits, llm-compressor's AWQ",
    "auto-round --steps 50 --batch 2": "4 bits, auto-round",
}


def measured(words: str, folder: Path) -> dict:
    """The run's summary, with the `seconds` and the peak `megabytes` of its process."""
    if not (cost := folder / "cost.json").exists():
        began = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "paring", "train", *words.split(), f"hydra.run.dir={folder}"])
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(1)
        cost.write_text(json.dumps({"seconds": time.perf_counter() - began, "megabytes": usage.ru_maxrss * 1024e-6}))
    return json.loads((folder / "summary.json").read_text()) | json.loads(cost.read_text())


def job_for(model: str, args: argparse.Namespace) -> str:
    return f"{JOB.format(text=args.text)} model.name={MODELS[model]} {WINDOWS}"


def method_row(model: str, method: str, args: argparse.Namespace) -> list[str]:
    title, words = METHODS[method]
    run = measured(f"{job_for(model, args)} {words}", args.out / f"{model}-{method}")
    dense, exported = run["dense"], run["exported"]
    scores = f"{dense['score']:.2f}", f"{exported['score']:.2f}", f"{exported['divergence']:.3f}"
    costs = run["train_seconds"], run["seconds"], run["megabytes"], exported["bytes"] / 1e6
    return [model, title, *scores, *(f"{cost:,.0f}" for cost in costs)]


def peer_row(model: str, peer: str, args: argparse.Namespace) -> list[str]:
    if not (result := args.out / f"{model}-peer-{peer.split()[0]}.json").exists():
        config = config_for(Request("train", job_for(model, args).split()))
        data = load_data(config, Bars(enabled=False))
        assert isinstance(data, TextWindows)
        calibration = data.calibration_windows(config["seed"], config["calibration"]["samples"])
        save_file({"calibration": calibration, "test": data.windows["test"]}, windows := args.out / "windows")
        script = Path(__file__).with_name("language_peers.py")
        subprocess.run([args.peers, script, MODELS[model], windows, result, *peer.split()], check=True)
    run = json.loads(result.read_text())
    scores = f"{run['dense']:.2f}", f"{run['score']:.2f}", f"{run['divergence']:.3f}"
    return [model, PEERS[peer], *scores, f"{run['seconds']:,.0f}", "", "", ""]


def depth_row(blocks: int, args: argparse.Namespace) -> list[str]:
    job = f"{JOB.format(text=args.text)} model.name={MODELS['SmolLM2-135M']} model.pretrained=false {NARROW}"
    job += f" model.args={{num_hidden_layers:{blocks}}} data.sequence_length=512 calibration.samples=2"
    run = measured(f"{job} data.test_windows=1 data.val_windows=1", args.out / f"depth-{blocks}")
    own = run["dense"]["bytes"] / 1e6
    return [f"{x:,.0f}" for x in (blocks, own, run["megabytes"], run["megabytes"] - own)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True, help="the folder of WikiText-2's raw files")
    parser.add_argument("--out", type=Path, default=Path("outputs/language"))
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--peers", help="the Python of an environment with llmcompressor and auto-round")
    parser.add_argument("--depths", nargs="*", type=int, default=[30, 300])
    parser.add_argument("--publish", action="store_true", help="rewrite the tables in docs/benchmarks.md")
    args = parser.parse_args()
    page = PAGE if args.publish else None
    args.out.mkdir(parents=True, exist_ok=True)
    rows = [peer_row("SmolLM2-135M", peer, args) for peer in PEERS if args.peers]
    if rows := rows + [method_row(model, method, args) for model in args.models for method in args.methods]:
        costs = "Seconds to compress", "Of the whole run", "Peak MB", "Weights, MB"
        publish("language", ["Model", "Method", "Dense", "Perplexity", "KL from dense", *costs], rows, page)
    if rows := [depth_row(blocks, args) for blocks in args.depths]:
        show(["Blocks", "The model's own MB", "Peak MB", "Beyond its own"], rows)


if __name__ == "__main__":
    main()
