"""Finding how many of a network's first layers are better left in float.

Every integer layer rescales each value that it writes, and a runtime changes the layout around operators that have no
integer form. A network with little arithmetic for each value may lose more by that than it gains, most of all in its
first layers, whose maps are large. Single kernels do not show it, so whole files are timed.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import nn

from paring.errors import ParingWarning
from paring.graph.axes import of_size
from paring.graph.calls import copy_of, probe
from paring.graph.inputs import Inputs
from paring.seeding import kept_generators
from paring.targets.onnx.engines import ENGINES
from paring.targets.onnx.kernel_times import Kernel, Timings, kernels_of
from paring.targets.onnx.onnx_file import file_to_time
from paring.targets.onnx.runtime import latencies_ms

_MOST_MACS = 100  # for each value that the layers write. With more, integers pay
_LANES = 16  # integer kernels work on so many channels at once, so a narrower layer's MACs do not count
_MANY_CONVS, _MANY_VALUES = 16, 100_000  # below both, a network is small, and runs on integers or in float as a whole
_SLACK = 0.02  # the milliseconds that integers may cost a small network, so that the noise of a timing decides little
_FEWEST_VALUES = 3_000  # with fewer, its convs cannot lose as much
_REGIONS = 2  # of the map's size, after which a prefix may end
_EXCHANGE = 0.1  # the power of the rounding error, so that halving it is worth 7% of the time
_SECONDS, _SMALL_SECONDS = 2.0, 0.2


def _values(kernel: Kernel) -> float:
    return kernel.outputs * math.prod(kernel.positions) / math.prod(kernel.strides)


def _prefixes(layers: Sequence[str], kernels: Mapping[str, list[Kernel]]) -> tuple[list[int], bool]:
    """Return the lengths to time, which is 0 alone where integers cannot lose, and whether the network is small."""
    called = {name: kernels[name][0] for name in layers if kernels.get(name)}
    convs = {name: kernel for name, kernel in called.items() if kernel.window}
    macs = sum(_values(k) * k.inputs / k.groups * math.prod(k.window) for k in called.values() if k.outputs >= _LANES)
    written = sum(map(_values, called.values()))
    small = len(convs) < _MANY_CONVS and written < _MANY_VALUES
    if macs > _MOST_MACS * written or (small and sum(map(_values, convs.values())) < _FEWEST_VALUES):
        return [0], small
    areas = {name: math.prod(conv.positions[1:]) for name, conv in convs.items()}
    starts: list[str] = []
    for name, area in areas.items():
        if not starts or 1 < area < areas[starts[-1]]:  # squeeze-excite works on one position, within a region
            starts.append(name)
    return [0, *map(layers.index, [] if small else starts[1 : 1 + _REGIONS]), len(layers)], small


def best_of(times: Sequence[float], errors: Sequence[float], slack: float = 0.0) -> int:
    """Return the index of the file to ship. The last is all in float, and the others differ from it by `errors`."""
    faster = [index for index in range(len(errors)) if times[index] < times[-1] + slack]
    return min(faster, key=lambda index: times[index] * errors[index] ** _EXCHANGE, default=len(errors))


def float_prefix(
    model: nn.Module,
    example: Inputs,
    layers: Sequence[str],
    quantize: Callable[[nn.Module, int], None],
    runtime: str,
    batch: int,
    threads: int,
    cache: Path | None,
) -> int:
    """Return how many of `layers` to leave in float. The times are kept, so one machine always gives one answer.

    `quantize` changes a copy of the model in place, with that many layers in float.
    """
    timed = of_size(model, example, batch)
    kernels = kernels_of(model, timed)
    prefixes, small = _prefixes(layers, kernels)
    if len(prefixes) == 1:
        return 0

    def measure() -> list[float]:
        files = [file_to_time(trial, timed, runtime) for trial in trials]
        seconds = _SMALL_SECONDS if small else _SECONDS
        return latencies_ms(files, timed, threads=threads, seconds=seconds, open_file=ENGINES[runtime].open)

    with kept_generators(), warnings.catch_warnings():
        warnings.simplefilter("ignore", ParingWarning)  # the real steps give them
        trials = [copy_of(model).eval() for _ in prefixes]
        for trial, prefix in zip(trials, prefixes, strict=True):
            quantize(trial, prefix)
        *rounded, exact = (probe(trial, example).nan_to_num(0, 0, 0) for trial in trials)
        errors = [float((output - exact).square().mean()) for output in rounded]
        try:
            times = Timings(runtime, threads, cache).of([repr(model), kernels, layers, prefixes], measure)
        except Exception as error:  # the forward is the user's code, and the real export has another way to trace it
            cause = str(error).strip().partition("\n")[0]
        else:
            return prefixes[best_of(times, errors, _SLACK * small)]
    message = f"every layer stays on integers, which may be slower than float, since the timing failed: {cause}"
    warnings.warn(f"{message}. Set quant.float_layers to choose.", ParingWarning, stacklevel=1)
    return 0
