"""Writing, opening and timing `model.pte`."""

import multiprocessing
from collections.abc import Sequence
from pathlib import Path

import torch

from paring.errors import ParingError
from paring.graph.inputs import Inputs
from paring.system.files import PlainData
from paring.system.progress import Progress
from paring.targets.artifact import Artifact, Written
from paring.targets.backend import Backend
from paring.targets.executorch.library import import_executorch, runtime_log_as_error
from paring.targets.executorch.pte_file import write_pte
from paring.targets.executorch.runner import Program
from paring.targets.graphs import Graph
from paring.targets.programs import require_quantized_for
from paring.targets.timing import Timing


class ExecuTorchBackend(Backend):
    """Lowers a model to XNNPACK, and runs the file in the runtime that ExecuTorch's wheel has for this machine."""

    def require_runtime(self) -> None:
        import_executorch()

    def write_graph(self, graph: Graph, path: Path) -> Written:
        require_quantized_for(graph.model, self.target.name)
        import_executorch()
        return write_pte(graph, path)

    def open_graph(self, path: Path, *, threads: int | None = None) -> Program:
        """Open a file. All the files of a process share one pool of threads, so `threads` has no effect here."""
        return Program(path)

    def metadata(self, path: Path) -> PlainData:
        try:
            return Program(path).metadata
        except (RuntimeError, KeyError, ValueError) as error:
            raise ParingError(f"{path} is no model.pte that Paring wrote, or is damaged") from error

    def time(
        self, artifacts: Sequence[Artifact], batch: Inputs, *, threads: int, seconds: float, progress: Progress | None
    ) -> list[Timing] | None:
        """Time the files in a forked process, which can have its own number of threads.

        Setting that number frees the runtime's pool of threads. If that were done in this process, every file that is
        open here, including the user's own, would crash at its next call.
        """
        import_executorch()
        from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)

        def time_and_send() -> None:
            torch.set_num_threads(1)  # torch's own threads do not survive a fork
            with runtime_log_as_error():
                _unsafe_reset_threadpool(threads)
            timings = Backend.time(self, artifacts, batch, threads=threads, seconds=seconds, progress=None)
            sender.send(timings)

        process = context.Process(target=time_and_send, daemon=True)
        process.start()
        sender.close()  # so that `recv` fails if the process dies
        try:
            return list(receiver.recv())
        except EOFError:
            process.join()
            raise ParingError(f"the process that times the files has ended with status {process.exitcode}") from None
        finally:
            process.kill()
            process.join()
