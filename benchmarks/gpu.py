"""`target=cuda` and the training on a GPU, and the tests that need one. It needs no data and no download.

python benchmarks/gpu.py --publish
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from contest import Figures, hold
from gpu_files import paring_file, torchao_fp8
from gpu_training import resnet50_step, training_pace, whole_command
from publishing import PAGE, publish

from paring.targets.cuda.device import why_no_gpu

MODELS = {"vit": "ViT-L/16, batch 64", "llama": "Two blocks of Llama-3-8B, 4 x 2,048 tokens"}
FORMATS = {"int": "int8", "fp8": "FP8"}
GRANULARITIES = ("PerRow", "PerTensor")
MODES = {"eager": False, "compiled": True}
PACES = {
    "resnet50-eager": "ResNet-50 at 224 px, from JPEG files",
    "resnet20-eager": "ResNet-20 at 32 px",
    "resnet20-compiled": "ResNet-20 at 32 px, with `compile=true`",
}


def files_of(model: str) -> dict:
    ours = {f"{model}-{format}": partial(paring_file, model, format) for format in ("bf16", *FORMATS)}
    return ours | {f"{model}-{kind}": partial(torchao_fp8, model, kind) for kind in GRANULARITIES}


PARTS = {
    "llama": files_of("llama"),
    "training": {name: partial(training_pace, name.split("-")[0], name.endswith("compiled")) for name in PACES},
    "vit": files_of("vit"),
    "command": {"command": whole_command},
    "steps": {
        f"{kind}-{mode}": partial(resnet50_step, kind == "qat", compiled)
        for kind in ("dense", "qat")
        for mode, compiled in MODES.items()
    },
}
ROUNDS = (("llama", "training"), ("vit", "command", "steps"))  # the parts of one round fit a GPU of 80 GB together


def file_rows(found: dict[str, Figures]) -> Iterator[list[str]]:
    for model, title in MODELS.items():
        if not PARTS[model].keys() <= found.keys():
            continue
        bfloat16 = found[f"{model}-bf16"]["ms"]
        torchao = min(found[f"{model}-{kind}"]["ms"] for kind in GRANULARITIES)
        for format, name in FORMATS.items():
            ms = found[f"{model}-{format}"]["ms"]
            yield [title, f"2:4 and {name}", f"{ms:.2f}", f"{bfloat16 / ms:.2f}", f"{torchao / ms:.2f}"]


def training_rows(found: dict[str, Figures]) -> Iterator[list[str]]:
    for mode in MODES:
        steps = [found.get(f"{kind}-{mode}") for kind in ("qat", "dense")]
        if all(steps):
            ours, dense = (f"{step['ms']:.1f} ms, {step['bytes'] / 1e9:.1f} GB" for step in steps)
            yield [f"A step of ResNet-50 with 2:4 and QAT, {mode}", ours, f"A dense step, {mode}", dense]
    for name, title in PACES.items():
        if name in found:
            ours, bare = (f"{found[name][key]:.1f} ms" for key in ("ms", "bare_ms"))
            yield [f"A step of `train.py`: {title}", ours, "A bare eager step", bare]
    if "command" in found:
        for name in ("model.pt2", "summary.json"):
            yield [f"ViT-L/16, from the end of training to `{name}`", f"{found['command'][name]:.0f} s", "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*PARTS, "tests"], default=[*PARTS, "tests"])
    parser.add_argument("--small", action="store_true", help="toy sizes, to check the script")
    parser.add_argument("--publish", action="store_true", help="rewrite the tables in docs/benchmarks.md")
    args = parser.parse_args()
    if why_no_gpu("fp8") and not args.small:
        raise SystemExit(f"nothing can be timed, since {why_no_gpu('fp8')}")
    tests = None
    if "tests" in args.only:  # they run while the first round is being built
        command = [sys.executable, "-m", "pytest", "-q", "-n", "4", "tests/targets/test_gpu.py"]
        tests = subprocess.Popen(command, cwd=Path(__file__).parents[1])
    found, failed = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        for parts in ROUNDS:
            contestants = {name: work for part in parts if part in args.only for name, work in PARTS[part].items()}
            if contestants:
                found |= hold(contestants, Path(scratch), small=args.small)
                failed += contestants.keys() - found.keys()
    page = PAGE if args.publish and not args.small and not failed else None
    headings = ["Model", "File", "Milliseconds", "Times faster than bfloat16", "Than torchao"]
    publish("gpu", headings, file_rows(found), page)
    publish("gpu_training", ["Work", "Paring", "Compared with", "Its time"], training_rows(found), page)
    if tests is not None and tests.wait():
        failed.append("the tests")
    if failed:
        raise SystemExit(f"These have failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
