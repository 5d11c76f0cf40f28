"""3x3 convs in float32 with a quarter of the multiplications, for evaluation on the CPU.

Winograd's F(4x4, 3x3) (Lavin and Gray, 2016) gives a 4x4 tile of the output from the 6x6 tile d of the input:

    Y = A' [sum over input channels of (G g G') * (B' d B)] A

A, B and G evaluate and interpolate polynomials at 0, +-P, +-Q and infinity. Written with tensor operators, the
transforms cost what the products save, so the kernel is `winograd.c`, built on first use for this processor.
"""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

_P, _Q = 0.625, 1.5  # these give a fifth of the rounding error of the usual 1 and 2
_GROUP = 12  # tiles at a time
_LANES = 16  # floats in the widest vector
_MOST_CHANNEL_PAIRS = 256 * 256  # beyond, the spread weights leave the cache and a direct conv wins
_FLAGS = ["-O2", "-march=native", "-ffp-contract=fast"]


@functools.cache
def _kernel() -> Callable[..., None] | None:
    """Building takes a third of a second. Nothing is kept, since a shared disk may serve other processors."""
    source, constants = Path(__file__).with_suffix(".c"), [f"-DP={_P}f", f"-DQ={_Q}f", f"-DGROUP={_GROUP}"]
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            compiler, library = shlex.split(os.environ.get("CC") or "cc"), str(Path(folder, "winograd.so"))
            command = [*compiler, *_FLAGS, *constants, "-shared", "-fPIC", str(source), "-o", library]
            subprocess.run(command, capture_output=True, check=True)
            kernel = ctypes.CDLL(library).convolve
    except (OSError, subprocess.CalledProcessError):
        return None
    kernel.argtypes, kernel.restype = [ctypes.c_void_p] * 6 + [ctypes.c_ssize_t] * 6, None
    return kernel


def suits(conv: nn.Conv2d, x: Tensor) -> bool:
    """Whether `convolve` computes this conv, is the faster way to, and can be built here."""
    plain = (conv.kernel_size, conv.stride, conv.padding, conv.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
    inputs, outputs = conv.in_channels, conv.out_channels
    channels = conv.groups == 1 and inputs % _LANES == outputs % _LANES == 0 and inputs * outputs <= _MOST_CHANNEL_PAIRS
    tiled = x.dtype == torch.float32 and x.dim() == 4 and min(x.shape[2:]) >= 4
    return plain and conv.padding_mode == "zeros" and channels and tiled and _kernel() is not None


def spread_weight(weight: Tensor) -> Tensor:
    """G g G', from (outputs, inputs, 3, 3) to (6, 6, inputs, outputs)."""
    points = torch.tensor([0, _P, -_P, _Q, -_Q], dtype=torch.float64)
    scale = (points[:, None] - points).fill_diagonal_(1).prod(1, keepdim=True)
    g = torch.cat([torch.vander(points, 3, increasing=True) / scale, torch.tensor([[0, 0, 1]])])
    return torch.einsum("ai,bj,kcij->abck", g, g, weight.double()).float().contiguous()


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None, *, relu: bool) -> Tensor:
    """conv(x) + bias + addend, then the ReLU, on the calling thread. `weight` is from `spread_weight`."""
    kernel, layout = _kernel(), torch.channels_last
    (images, inputs, height, width), outputs = x.shape, weight.shape[-1]
    fits = weight.shape == (6, 6, inputs, outputs) and inputs % _LANES == outputs % _LANES == 0 and x.numel()
    if kernel is None or not fits:
        raise RuntimeError(f"no Winograd kernel for an input of {tuple(x.shape)} and {outputs} output channels")
    result = torch.empty((images, outputs, height, width), dtype=x.dtype, device=x.device, memory_format=layout)
    tensors = (
        x.contiguous(memory_format=layout),
        weight.contiguous(),
        None if bias is None else bias.expand(outputs).contiguous(),
        None if addend is None else addend.expand_as(result).contiguous(memory_format=layout),
        x.new_empty(_GROUP * 36 * (inputs + outputs)),
        result,
    )
    if not all(tensor is None or (tensor.is_cpu and tensor.dtype == torch.float32) for tensor in tensors):
        raise RuntimeError("the Winograd kernel takes float32 tensors on the CPU")
    addresses = (None if tensor is None else tensor.data_ptr() for tensor in tensors)
    kernel(*addresses, images, height, width, inputs, outputs, relu)
    return result
