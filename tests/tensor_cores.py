"""A stand-in for a GPU: the CPU, with kernels that insist on what cuBLASLt and cuSPARSELt insist on."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from paring.targets.cuda import device
from paring.targets.cuda.runner import plain_operators
from paring.targets.timing import Timing


def _compress(weight):
    """Two values of every four, and then their places, as cuSPARSELt's own layout has them in one tensor."""
    groups = weight.float().reshape(len(weight), -1, 4)
    assert weight.is_contiguous() and not len(weight) % 32 and not weight.shape[1] % 32
    assert ((groups != 0).sum(2) <= 2).all()
    places = groups.abs().topk(2).indices.sort().values
    return torch.cat([groups.gather(2, places).flatten(1), places.flatten(1).float()], 1).to(weight.dtype)


def _sparse_mm(packed, dense, bias=None, alpha=None, out_dtype=None, transpose_result=False, *_):
    assert packed.dtype == dense.dtype and not dense.shape[1] % 16 and (out_dtype is None) == (dense.itemsize == 2)
    assert dense.itemsize == 2 or dense.t().is_contiguous()  # 8-bit products take their dense side by columns
    assert bias is None  # which gives wrong results beside a vector of scales
    values, places = (part.reshape(len(packed), -1, 2) for part in packed.float().chunk(2, 1))
    weight = torch.zeros(*values.shape[:2], 4).scatter(2, places.long(), values).flatten(1)
    result = weight @ dense.float()
    if alpha is not None:
        assert packed.dtype == torch.int8 and alpha.dtype == torch.float32 and alpha.shape == (len(packed),)
        result = result * alpha[:, None]
    return (result.t() if transpose_result else result).contiguous().to(out_dtype or dense.dtype)


def _search(packed, dense, bias, alpha, out_dtype, transpose_result):
    """Each shape gets an algorithm of its own."""
    _sparse_mm(packed, dense, bias, alpha, out_dtype, transpose_result)
    return len(packed) // 32, -1, dense.shape[0] // 32, 99


class Recorded(plain_operators):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in ("_int_mm", "_scaled_mm"):
            first, second = args[:2]
            assert len(first) > 16 and not second.shape[0] % 16 and not second.shape[1] % 16
            assert first.is_contiguous() and second.t().is_contiguous()
        if name == "_scaled_mm":
            scales = [list(scale.shape) for scale in args[2:4]]
            assert scales in ([[], []], [[len(first), 1], [1, second.shape[1]]])
            assert len(args) < 5 or args[4] is None or args[4].dtype == torch.bfloat16
        if name in ("_int_mm", "_scaled_mm", "_cslt_sparse_mm", "addmm", "mm"):
            self.calls.append((name, args[{"_cslt_sparse_mm": 0, "addmm": 2}.get(name, 1)].numel()))
        return super().__torch_dispatch__(func, types, args, kwargs)


@contextmanager
def stand_in(cost):
    """`cost(operator, weights)` is the time of one product, so that a test decides which kernel is the fastest."""

    def timed(calls, seconds, in_graphs=True):
        timings = []
        for call in calls:
            with Recorded() as recorded:
                call()
            timings.append(Timing([sum(cost(*entry) for entry in recorded.calls)] * 4, 0))
        return timings

    with pytest.MonkeyPatch.context() as patch, torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cslt_compress", _compress, "CPU")
        library.impl("_cslt_sparse_mm", _sparse_mm, "CPU")
        patch.setattr(torch._C, "_cusparselt", SimpleNamespace(mm_search=_search), raising=False)
        patch.setattr(device, "why_no_gpu", lambda format: None)
        patch.setattr(device, "device_for", lambda format: torch.device("cpu"))
        patch.setattr(torch.cuda, "get_device_name", lambda: "a stand-in")
        patch.setattr(device, "compiled", lambda module, **_: module)
        patch.setattr(device, "timed", timed)
        patch.setattr("paring.targets.cuda.runner.plain_operators", torch.no_grad)
        yield


@contextmanager
def recorded_graphs():
    """Stands in for CUDA graphs. A replay repeats the recorded operators on the recorded tensors, and runs no Python.

    It yields the graphs that are made.
    """
    graphs = []

    class Graph(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.steps, self.replays = [], 0
            graphs.append(self)

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if not func.is_view:
                self.steps.append((func, args, kwargs or {}, result))
            return result

        def replay(self):
            self.replays += 1
            for func, args, kwargs, result in self.steps:
                for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.copy_(new)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "CUDAGraph", Graph)
        patch.setattr(torch.cuda, "graph", lambda graph: graph)
        yield graphs
