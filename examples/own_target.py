"""A target of your own: a `torch.export` program, which PyTorch runs on a CPU without the model's code.

PYTHONPATH=examples paring train plugins=[own_target] target=torch_cpu prune=magnitude
"""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import torch

import paring

METADATA = "metadata.json"


class Program(paring.Runner):
    """An open file. Paring scores and times a run through `run`."""

    def __init__(self, path: Path, metadata: dict[str, Any], threads: int | None) -> None:
        self.module = torch.export.load(path).module()
        self.names, self.output_names = metadata["inputs"], metadata["outputs"]
        self.threads = threads

    def run(self, feed: dict[str, Any]) -> list[Any]:
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads or threads)
        try:
            with torch.no_grad():
                outputs = self.module(*map(torch.as_tensor, feed.values()))
        finally:
            torch.set_num_threads(threads)
        return [y.numpy() for y in outputs]


class TorchCpu(paring.Backend):
    def serialized(self, graph: paring.Graph) -> bytes:
        program, inputs, outputs = paring.export_program(graph)
        program.example_inputs = None  # which are the user's data
        metadata = {**graph.options.metadata, "inputs": inputs, "outputs": outputs}
        stream = io.BytesIO()
        torch.export.save(program, stream, extra_files={METADATA: json.dumps(metadata)})
        return stream.getvalue()

    def metadata(self, path: Path) -> dict[str, Any]:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if name.endswith(f"/{METADATA}"):
                    return json.loads(archive.read(name))
        raise paring.ParingError(f"{path} was not written for target=torch_cpu")

    def open_graph(self, path: Path, *, threads: int | None = None) -> Program:
        return Program(path, self.metadata(path), threads)


def load(path):
    """Open the file in a run's `predict.py`. That gets a copy of this function, so it has its own imports."""
    import json

    import torch

    extra = {"metadata.json": ""}
    module = torch.export.load(path, extra_files=extra).module()
    names = json.loads(extra["metadata.json"])["outputs"]

    def run(inputs):
        with torch.no_grad():
            outputs = module(*map(torch.as_tensor, inputs))
        return {name: y.numpy() for name, y in zip(names, outputs, strict=True)}

    return run


paring.register(
    paring.Target(
        "torch_cpu",
        title="PyTorch on a CPU",
        backend=TorchCpu,
        file_name="model.pt2",
        requires="the release of PyTorch that wrote it",
        packages=("torch",),
        script=(load,),
        usage=lambda summary, path: [f"torch.export.load({path.name!r}).module()(x)"],
    )
)
