"""Writing, opening and timing ONNX files, for each target (that is, runtime) which takes them.

The "dense" file is that of the uncompressed model. A "packed" file is a smaller copy of a file, which leaves out zeros
and stores each weight in only the bits that it needs. The base class `Backend` documents each method.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto

from paring.errors import ParingError
from paring.graph.inputs import Inputs
from paring.records.summaries import Figures
from paring.system.files import PlainData
from paring.targets.artifact import Written
from paring.targets.backend import Backend
from paring.targets.clock import Clock
from paring.targets.graphs import Graph
from paring.targets.onnx import load_cost
from paring.targets.onnx.engines import Engine
from paring.targets.onnx.graph_edits import metadata_of
from paring.targets.onnx.kernel_times import OnnxClock
from paring.targets.onnx.onnx_file import exporter, write_onnx
from paring.targets.onnx.packed_file import export_packed
from paring.targets.onnx.packing import NODE_BYTES_PER_STREAM, NODE_BYTES_PER_TENSOR
from paring.targets.runner import Runner


class OnnxBackend(Backend):
    """Writes and runs ONNX files. A subclass sets `engine`, which holds all that is particular to its runtime."""

    engine: Engine
    dense_form = "onnx"  # part of the cache key of the dense file, which all these targets therefore share

    @property
    def runs_in(self) -> str:
        return self.engine.runs_in

    def warm_up(self) -> None:
        exporter()  # called for its effect: it builds and caches the exporter's table of operators, which is slow

    def write_graph(self, graph: Graph, path: Path) -> Written:
        return Written(write_onnx(graph, path, self.target.name))

    def write_dense_graph(self, graph: Graph, path: Path) -> None:
        """Write the file for ONNX Runtime, since every runtime shares one dense file."""
        write_onnx(graph, path, "cpu")  # "cpu" is the name of ONNX Runtime's target

    def write_packed(self, path: Path, example: Inputs, least_saving: float) -> Path | None:
        return export_packed(path, example, least_saving=least_saving)

    def packing_overhead(self, layers: int, widths: int) -> int:
        # These are the bytes of the nodes that unpack the weights. Each packed layer has its own nodes, and each of the
        # different bit `widths` counts as one stream of packed values, which has nodes too.
        return NODE_BYTES_PER_TENSOR * layers + NODE_BYTES_PER_STREAM * widths

    def open_graph(self, path: Path, *, threads: int | None = None) -> Runner:
        return self.engine.open(path, threads=threads)

    def clock(self, threads: int, cache: Path | None) -> Clock | None:
        return OnnxClock(self.target.name, threads, cache) if self.runs_in_own_runtime else None

    def metadata(self, path: Path) -> PlainData:
        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
        except OSError as error:
            raise ParingError(f"cannot read {path}: {error.strerror}") from error
        except DecodeError:
            model = ModelProto()  # an empty model, which is refused below
        if not model.graph.node:
            raise ParingError(f"{path} is not an ONNX file, or is damaged; paring export writes one from a checkpoint")
        return metadata_of(model)

    def load_cost(self, path: Path) -> Figures:
        """Measure the loading in a fresh process.

        The result is empty except on Linux, since only Linux reports that process's own peak memory.
        """
        if sys.platform != "linux" or not self.runs_in_own_runtime:
            return {}
        # `load_cost` is here the imported module, which runs as a script. `-P` keeps its folder off `sys.path`.
        command = [sys.executable, "-P", load_cost.__file__, self.target.name, str(path)]
        environment = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
        # The script prints its figures as JSON, on its last line.
        return {} if done.returncode else json.loads(done.stdout.splitlines()[-1])
