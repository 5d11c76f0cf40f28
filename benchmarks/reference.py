"""The reference ResNet-20 and its data, as the benchmarks take them from the command line."""

import argparse
from pathlib import Path

from jobs import job_for
from torch import nn

from paring.data.batches import first_samples
from paring.graph.inputs import Batch
from paring.run.stored import model_from_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True, help="CIFAR-10 as a class folder")
    parser.add_argument("--weights", required=True, help="dense ResNet-20 weights")
    parser.add_argument("--publish", action="store_true", help="rewrite the tables in docs/benchmarks.md")


class Reference:
    def __init__(self, args: argparse.Namespace, *overrides: str) -> None:
        files = [f"data.root={args.data}", f"weights={args.weights}"]
        self.overrides = ["model=resnet20", "data=folder", "data.flip=true", "data.batch_size=128", *files, *overrides]
        self.job = job_for(self.overrides)
        self.config, self.data = self.job.config, self.job.data

    def model(self) -> nn.Module:
        weights = Path(self.config["weights"])
        return model_from_file(self.job.build, weights).eval()

    def validation(self, samples: int) -> list[Batch]:
        return list(first_samples(self.data.evaluation("val"), samples))
