"""With no training: the ways to share sparsity among layers, and what each step of `prune=asp` adds.

python benchmarks/oneshot.py --data cifar10-jpeg --weights resnet20-reference.safetensors
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from jobs import predictions
from publishing import show
from reference import Reference, add_arguments
from torch import nn

import paring
from paring.callbacks.base import CompressionCallback
from paring.callbacks.context import Context
from paring.callbacks.order import begin, finish
from paring.run.processes.process import prepare_process, quiet_libraries
from paring.targets.onnx.runtime import Session

BLOCKS = {"exclude": ["@first", "@last"]}


class Bench:
    def __init__(self, reference: Reference, split: str) -> None:
        self.reference, self.split, self.findings = reference, split, {}

    def compress(self, *methods: CompressionCallback) -> nn.Module:
        model, data = self.reference.model().to(memory_format=torch.channels_last), self.reference.data
        begin(
            methods,
            model,
            Context(lambda: data.calibration(0, 1024), self.reference.validation, trains=False, findings=self.findings),
        )
        finish(methods)
        return model

    def score(self, model: nn.Module) -> str:
        with tempfile.TemporaryDirectory() as folder:
            paring.export_onnx(model, torch.zeros(2, 3, 32, 32), path := Path(folder, "model.onnx"))
            correct = torch.eq(*predictions(Session(path), self.reference.data.evaluation(self.split)))
        return f"{100 * correct.double().mean():.2f}"

    def allocation(self) -> list[list[str]]:
        ways = {
            "Uniform magnitude": lambda s: paring.MagnitudePruning(s, scope="uniform", **BLOCKS),
            "Global magnitude": lambda s: paring.MagnitudePruning(s, **BLOCKS),
            "`prune=sensitive`": lambda s: paring.SensitivePruning(s, **BLOCKS),
        }
        rows = []
        for name, make in ways.items():
            scores = [
                [self.score(self.compress(make(s), *bn)) for bn in ([], [paring.BNReestimation()])]
                for s in (0.7, 0.8, 0.9)
            ]
            rows.append([name, *(" / ".join(pair) for pair in scores)])
        return rows

    def defaults(self) -> list[list[str]]:
        ways = {
            "Magnitude masks (`experiment=classic`)": [paring.ASP(**BLOCKS)],
            "+ BN re-estimation": [paring.ASP(**BLOCKS), paring.BNReestimation()],
            "+ channel permutation": [paring.ASP(permute=True, **BLOCKS), paring.BNReestimation()],
            "+ quick refit (the default)": [paring.ASP(permute=True, refit=True, **BLOCKS), paring.BNReestimation()],
        }
        rows = []
        for name, methods in ways.items():
            began = time.process_time()
            model = self.compress(*methods, paring.BNFolding(), paring.QAT())
            seconds = time.process_time() - began
            rows.append([name, self.score(model), f"{seconds:.0f}"])
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--split", choices=("val", "test"), default="test", help="use val to choose between settings")
    args = parser.parse_args()
    prepare_process()
    bench = Bench(Reference(args), args.split)
    with quiet_libraries():
        show(["2:4 and int8", "Accuracy", "CPU s"], bench.defaults())
        show(["Without / with BN re-estimation", "70%", "80%", "90%"], bench.allocation())


if __name__ == "__main__":
    main()
