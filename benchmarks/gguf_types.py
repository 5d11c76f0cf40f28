"""Paring's GGUF files beside llama-quantize's with an importance matrix, from the same calibration windows."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from jobs import job_for
from publishing import PAGE, publish

SMOL = "HuggingFaceTB/SmolLM2-135M"
# For each job, the model, the type that `llama-quantize` writes, and Paring's recipe.
JOBS = {
    "smol-q4_0": (SMOL, "Q4_0", "quant.format=q4_0"),
    "smol-budget": (SMOL, "Q4_K_M", "quant.size_budget={bytes}"),
}


def llama(program: str, *words: object) -> str:
    return subprocess.run([f"llama-{program}", *map(str, words)], capture_output=True, text=True, check=True).stdout


def run_paring(words: list[str], folder: Path) -> dict:
    """In a process of its own, whose time and peak of memory are kept beside its summary."""
    if not (folder / "summary.json").exists():
        began = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "paring", "train", *words, f"hydra.run.dir={folder}"])
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(1)
        (folder / "cost.json").write_text(json.dumps([time.perf_counter() - began, usage.ru_maxrss * 1024]))
    return json.loads((folder / "summary.json").read_text())


def measure(name: str, args: argparse.Namespace) -> list[str]:
    model, theirs, recipe = JOBS[name]
    home = args.out / model.partition("/")[2]
    words = ["model=hf", f"model.name={model}", "target=llamacpp", f"data.train={args.train}", f"data.test={args.test}"]
    words += ["data.sequence_length=512", "data.test_windows=16", "calibration.samples=16", "logger=none"]
    words += ["data.val_windows=1", f"cache_dir={home / 'cache'}"]
    if not (matrix := home / "imatrix.gguf").exists():
        run_paring([*words, "data.test_windows=1"], home / "dense")
        data = job_for(words).data
        (text := home / "calibration.txt").write_text(data.tokenizer.decode(data.calibration_windows(0, 16).flatten()))
        llama("imatrix", "-m", home / "dense/model.gguf", "-f", text, "-c", 512, "-o", matrix)
    scoring = ["-c", 512, "--chunks", 16, "--kl-divergence-base", logits := home / "dense.logits"]
    if not logits.exists():
        llama("perplexity", "-m", home / "dense/model.gguf", "-f", args.test, *scoring)
    if not (peer := home / f"{theirs}.gguf").exists():
        llama("quantize", "--imatrix", matrix, home / "dense/model.gguf", peer, theirs)
    run_paring([*words, "quant=ptq", *recipe.format(bytes=peer.stat().st_size).split()], folder := home / name)
    files = peer, folder / "model.gguf"
    if not (kept := folder / "compared.json").exists():
        printed = (llama("perplexity", "-m", file, *scoring, "--kl-divergence") for file in files)
        divergences = [float(re.findall(r"Mean\s+KLD:\s+(\S+)", text)[0]) for text in printed]
        timing = ["-p", 0, "-n", 32, "-r", 3, "-t", 1, "-o", "json"]
        speeds = [
            json.loads(llama("bench", "-m", file, *timing))[0]["avg_ts"] for file in (home / "dense/model.gguf", *files)
        ]
        kept.write_text(json.dumps([divergences, speeds]))
    (divergences, speeds), (seconds, peak) = (
        json.loads((folder / n).read_text()) for n in ("compared.json", "cost.json")
    )
    return [
        model.partition("/")[2],
        f"`{recipe.partition('={')[0]}` / {theirs}",
        " / ".join(f"{file.stat().st_size / 1e6:.1f}" for file in files[::-1]),
        " / ".join(f"{value:.3f}" for value in divergences[::-1]),
        " / ".join(f"{speed / speeds[0]:.1f}" for speed in speeds[:0:-1]),
        f"{seconds / 60:.1f}",
        f"{peak / 1e9:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True, help="WikiText-2's raw validation text")
    parser.add_argument("--test", required=True, help="WikiText-2's raw test text")
    parser.add_argument("--out", type=Path, default=Path("outputs/gguf"))
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--publish", action="store_true", help="rewrite the table in docs/benchmarks.md")
    args = parser.parse_args()
    headings = [
        "Model",
        "Paring / `llama-quantize`",
        "MB",
        "KL from 16 bits",
        "Generation, times faster",
        "Minutes",
        "GB",
    ]
    publish("gguf", headings, [measure(name, args) for name in args.only], PAGE if args.publish else None)


if __name__ == "__main__":
    main()
