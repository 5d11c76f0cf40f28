"""Going through the blocks. Each one's results go to a file, from which a run that was killed goes on."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from paring.calibration.blockwise.block_fit import BlockFit, Result, Work, assign
from paring.calibration.blockwise.window_scores import first_states
from paring.errors import ParingError
from paring.files import write_bytes
from paring.formats.groups import Coded
from paring.graph.blocks import Stack
from paring.graph.spool import Spool
from paring.progress import Progress, counted


def _file(folder: Path, index: int) -> Path:
    return folder / f"{index}.safetensors"


def _write(path: Path, results: dict[str, Result], dtype: torch.dtype) -> None:
    tensors: dict[str, Tensor] = {}
    for name, result in results.items():
        parts = result._asdict() if isinstance(result, Coded) else {"weight": result.to(dtype)}
        tensors |= {f"{name}/{key}": part.cpu().contiguous() for key, part in parts.items()}
    write_bytes(path, safetensors.torch.save(tensors))


def read_results(folder: Path, index: int) -> Iterator[tuple[str, Result]]:
    """By the layers' names within the block."""
    try:
        tensors = safetensors.torch.load((path := _file(folder, index)).read_bytes())
        tensors = {key.replace("/steps", "/scales"): tensor for key, tensor in tensors.items()}  # their earlier name
    except safetensors.SafetensorError as error:
        raise ParingError(f"{path} is damaged; delete it and the later blocks' files to go on") from error
    for name in sorted({key.partition("/")[0] for key in tensors}):
        whole = tensors.get(f"{name}/weight")
        yield name, Coded(*(tensors[f"{name}/{key}"] for key in Coded._fields)) if whole is None else whole


def walk(stack: Stack, work: Work, windows: Tensor, folder: Path, scratch: Path, progress: Progress) -> None:
    """Only one block is on the device, and only its inputs are held. The model itself stays dense."""
    ours: Sequence[Tensor] = first_states(stack, windows if work.needs_data else windows[:1], scratch)
    ours = ours if work.needs_data else ()
    dense = ours if work.is_aimed else ()
    for index in counted(range(len(stack)), "Compressing blocks", progress):
        block = stack.block(index, windows.shape[1])
        if _file(folder, index).exists():
            dense = Spool((block(states).cpu() for states in dense), scratch)
        else:
            fit, own = BlockFit(block, ours, dense, scratch), work.within(f"{stack.path}.{index}.")
            try:
                fit.prune(own)
                fit.round(own)
            except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
                raise ParingError(f"block {index} cannot be solved; raise the damping. {error}") from error
            _write(_file(folder, index), fit.results, stack.dtype)
            dense = fit.dense_outputs
            del fit
        assign(block, dict(read_results(folder, index)))
        ours = Spool((block(states).cpu() for states in ours), scratch)
