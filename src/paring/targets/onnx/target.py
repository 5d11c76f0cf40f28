"""The targets whose file is ONNX."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from torch import nn

from paring.errors import ParingError
from paring.graph.inputs import Inputs
from paring.records.summaries import Figures
from paring.system.progress import Progress
from paring.targets.onnx import load_cost
from paring.targets.onnx.engines import ENGINES
from paring.targets.onnx.graph_edits import metadata_of
from paring.targets.onnx.onnx_file import write_onnx
from paring.targets.onnx.packed_file import export_packed
from paring.targets.onnx.runtime import Session, timings_of
from paring.targets.target import ExportOptions, Runner, Target, Timing, Written


class OnnxTarget(Target):
    def __init__(self, name: str) -> None:
        self.name, self.engine = name, ENGINES[name]

    @property
    def runs_in(self) -> str:
        return self.engine.runs_in

    def shortfall(self) -> str | None:
        if self.is_run:
            return None
        return (
            f"{self.supports.title} is not run here. The file will be scored in {self.runs_in}, and not timed for it."
        )

    def write(self, model: nn.Module, example: Inputs, path: Path, options: ExportOptions) -> Written:
        return Written(write_onnx(model, example, path, options, runtime=self.name))

    def write_packed(self, path: Path, example: Inputs, least_saving: float) -> Path | None:
        return export_packed(path, example, least_saving=least_saving)

    def metadata(self, path: Path) -> dict[str, Any]:
        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
        except OSError as error:
            raise ParingError(f"cannot read {path}: {error.strerror}") from error
        except DecodeError:
            model = onnx.ModelProto()
        if not model.graph.node:
            raise ParingError(f"{path} is not an ONNX file, or is damaged; paring export writes one from a checkpoint")
        return metadata_of(model)

    def open(self, path: Path, *, threads: int | None = None) -> Runner:
        return self.engine.open(path, threads=threads)

    def time(
        self, paths: Sequence[Path], batch: Inputs, *, threads: int, seconds: float, progress: Progress | None = None
    ) -> list[Timing]:
        open_file = self.engine.open if self.is_run else Session
        return timings_of(paths, batch, threads=threads, seconds=seconds, open_file=open_file)

    def load_cost(self, path: Path) -> Figures:
        """Only Linux tells a new process's own peak of memory."""
        if sys.platform != "linux" or not self.is_run:
            return {}
        command = [sys.executable, "-P", load_cost.__file__, self.name, str(path)]
        settings = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
        done = subprocess.run(command, capture_output=True, text=True, env=settings, check=False)
        return {} if done.returncode else json.loads(done.stdout.splitlines()[-1])
