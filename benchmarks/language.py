"""A language model in 4 bits without training, beside llm-compressor and auto-round.

Finished runs in --out are reused. python benchmarks/language.py --text wikitext-2-raw --peers peers/bin/python
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from publishing import PAGE, publish
from safetensors.torch import save_file

from paring.recipes.composition import Request, config_for
from paring.reports.terminal import Bars
from paring.tasks.causal_lm.text_windows import TextWindows
from paring.tasks.choice import load_data

MODEL = "HuggingFaceTB/SmolLM2-135M"
JOB = (
    "model=hf model.name={model} data=text data.train={text}/wiki.valid.raw data.test={text}/wiki.test.raw logger=none "
    "data.sequence_length=512 data.test_windows=16 calibration.samples=16"
)
RECIPE = "quant=ptq quant.weight_bits=4 quant.group_size=64 quant.symmetric=false"
# Each peer's title, and the arguments of `language_peers.py` for it.
PEERS = {
    "llm-compressor's GPTQ": ["gptq"],
    "llm-compressor's AWQ": ["awq"],
    "auto-round, with a sixteenth of its default budget": ["auto-round", "--steps", "50", "--batch", "2"],
}


def paring_rows(words: list[str], folder: Path) -> list[list[str]]:
    """Return the rows of the dense model and of Paring's."""
    if not (folder / "summary.json").exists():
        command = [sys.executable, "-m", "paring", "train", *words, *RECIPE.split(), f"hydra.run.dir={folder}"]
        subprocess.run(command, check=True)
    summary = json.loads((folder / "summary.json").read_text())
    exported = summary["exported"]
    return [
        ["None", f"{summary['dense']['score']:.2f}", ""],
        ["Paring", f"{exported['score']:.2f}", f"{exported['divergence']:.3f}"],
    ]


def write_windows(words: list[str], path: Path) -> None:
    """Write the tokens on which Paring calibrates and scores, so that the peers get the same."""
    config = config_for(Request("train", words))
    data = load_data(config, Bars(enabled=False))
    assert isinstance(data, TextWindows)
    calibration = data.calibration_windows(config.seed, config.calibration.samples)
    save_file({"calibration": calibration, "test": data.windows["test"]}, path)


def peer_row(title: str, windows: Path, python: str) -> list[str]:
    arguments = PEERS[title]
    result = windows.with_name(f"{arguments[0]}.json")
    if not result.exists():
        script = Path(__file__).with_name("language_peers.py")
        subprocess.run([python, script, MODEL, windows, result, *arguments], check=True)
    figures = json.loads(result.read_text())
    return [title, f"{figures['score']:.2f}", f"{figures['divergence']:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True, help="the folder of WikiText-2's raw files")
    parser.add_argument("--peers", required=True, help="the Python of an environment with the two peers")
    parser.add_argument("--out", type=Path, default=Path("outputs/language"))
    parser.add_argument("--publish", action="store_true", help="rewrite the table in docs/benchmarks.md")
    args = parser.parse_args()
    words = JOB.format(model=MODEL, text=args.text).split()
    rows = paring_rows(words, args.out / "run")
    write_windows(words, args.out / "windows")
    rows += [peer_row(title, args.out / "windows", args.peers) for title in PEERS]
    publish("language", ["Quantizer", "Perplexity", "KL"], rows, PAGE if args.publish else None)


if __name__ == "__main__":
    main()
