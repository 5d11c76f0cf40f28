"""Paring's GGUF files beside llama-quantize's with an importance matrix, from the same calibration windows."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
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
    """Run Paring in a process of its own, and keep its time beside its summary."""
    if not (folder / "summary.json").exists():
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "paring", "train", *words, f"hydra.run.dir={folder}"], check=True)
        (folder / "seconds.json").write_text(json.dumps(time.perf_counter() - began))
    return json.loads((folder / "summary.json").read_text())


def speedups_of(files: Sequence[Path], dense: Path) -> list[float]:
    """Return how many times faster each file generates than the dense one, on one thread. They take turns."""

    def tokens_a_second(file: Path) -> float:
        return json.loads(llama("bench", "-m", file, "-p", 0, "-n", 64, "-r", 1, "-t", 1, "-o", "json"))[0]["avg_ts"]

    rounds = [[tokens_a_second(file) for file in (dense, *files)] for _ in range(5)]
    return [statistics.median(speeds[place] / speeds[0] for speeds in rounds) for place in range(1, len(files) + 1)]


def measure(name: str, args: argparse.Namespace) -> list[list[str]]:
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
    files = folder / "model.gguf", peer
    if not (kept := folder / "divergences.json").exists():
        printed = (llama("perplexity", "-m", file, *scoring, "--kl-divergence") for file in files)
        kept.write_text(json.dumps([float(re.findall(r"Mean\s+KLD:\s+(\S+)", text)[0]) for text in printed]))
    divergences = json.loads(kept.read_text())
    speedups = speedups_of(files, home / "dense/model.gguf")
    seconds = json.loads((folder / "seconds.json").read_text())
    titles = f"Paring, `{recipe.partition('={')[0]}`", f"`llama-quantize`, {theirs}"
    return [
        [title, f"{file.stat().st_size / 1e6:.1f}", f"{divergence:.3f}", f"{speedup:.1f}", minutes]
        for title, file, divergence, speedup, minutes in zip(
            titles, files, divergences, speedups, (f"{seconds / 60:.0f}", ""), strict=True
        )
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True, help="WikiText-2's raw validation text")
    parser.add_argument("--test", required=True, help="WikiText-2's raw test text")
    parser.add_argument("--out", type=Path, default=Path("outputs/gguf"))
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--publish", action="store_true", help="rewrite the table in docs/benchmarks.md")
    args = parser.parse_args()
    headings = ["File", "MB", "KL", "Times faster at generating", "Minutes to make"]
    rows = [row for name in args.only for row in measure(name, args)]
    publish("gguf", headings, rows, PAGE if args.publish else None)


if __name__ == "__main__":
    main()
