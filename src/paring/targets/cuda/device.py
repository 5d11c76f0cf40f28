"""Finding a GPU that can run a file, and compiling and timing on it."""

from collections.abc import Sequence

import torch
from torch import nn

from paring.targets.cuda.standalone import cuda_graph
from paring.targets.timing import Timed, Timing, in_turns

_LEAST_CAPABILITY = {"int": (8, 0), "fp8": (8, 9)}  # for each number format, CUDA's (major, minor) compute capability


def why_no_gpu(format: str) -> str | None:
    """Return why this machine has no GPU with sparse tensor cores for the number format, or None if it has one."""
    if not torch.cuda.is_available():
        return "there is no CUDA GPU"
    found = torch.cuda.get_device_capability()
    least = _LEAST_CAPABILITY[format]
    if found < least:  # both are versions, as (major, minor)
        return f"this GPU has compute capability {found[0]}.{found[1]}, and {format} kernels need {least[0]}.{least[1]}"
    return None


def device_for(format: str) -> torch.device:
    """Return the GPU if it has kernels for the number format, and else the CPU."""
    return torch.device("cpu") if why_no_gpu(format) else torch.device("cuda", torch.cuda.current_device())


def compiled(module: nn.Module) -> nn.Module:
    """Compile for one shape of input. That fuses each layer's scaling and rounding with the operators around it."""
    return torch.compile(module, dynamic=False)  # type: ignore[return-value]


def event_ms(call: Timed) -> float:
    """Return the milliseconds that the GPU takes for one call, from CUDA events."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def working_bytes(call: Timed) -> int:
    """Return the most memory that one call holds at once, beyond what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


@torch.no_grad()
def timed(calls: Sequence[Timed], seconds: float, *, in_graphs: bool = True) -> list[Timing]:
    """Time the calls alternately for about `seconds`, with CUDA events, and measure the memory that each one needs.

    Each is replayed from a CUDA graph, unless `in_graphs` is false.
    """
    for call in calls:
        call()  # the first call compiles, and takes memory that later ones do not
    peaks = [working_bytes(call) for call in calls]
    if in_graphs:
        calls = [cuda_graph(call) for call in calls]
    timings = in_turns(calls, seconds, event_ms)
    for timing, peak in zip(timings, peaks, strict=True):
        timing.peak_bytes = peak
    return timings
