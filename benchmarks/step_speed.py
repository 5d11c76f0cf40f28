"""One training step of Paring and of its peers, on the same model and batch."""

import copy
import statistics
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from timing import interleaved, milliseconds, peak_megabytes, ratio, verdict
from torch import Tensor, nn
from torchvision.models import mobilenet_v2

import paring
from paring.models.cifar_resnet import resnet20

LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
CASES = {"ResNet-20": (resnet20, (128, 3, 32, 32)), "MobileNetV2": (mobilenet_v2, (32, 3, 96, 96))}


def step_of(model: nn.Module, images: Tensor, layout: torch.memory_format = torch.channels_last) -> Callable[[], None]:
    model, images = model.to(memory_format=layout), images.contiguous(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, foreach=True)
    labels = torch.arange(len(images)) % 10

    def step() -> None:
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def fx_qat(model: nn.Module, images: Tensor) -> nn.Module:
    from torch.ao.quantization import get_default_qat_qconfig_mapping
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    return prepare_qat_fx(copy.deepcopy(model).train(), get_default_qat_qconfig_mapping("x86"), (images,))


def pt2e_qat(model: nn.Module, images: Tensor) -> nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    return prepare_qat_pt2e(torch.export.export(copy.deepcopy(model).train(), (images,)).module(), quantizer)


def ours(model: nn.Module, images: Tensor) -> nn.Module:
    """Return a copy of the model with 2:4 sparsity, ready for quantization-aware training."""
    model = copy.deepcopy(model)
    paring.prune_nm(model, example_input=images[:2])
    paring.reestimate_bn(model, [images])
    paring.fold_bn(model)
    paring.quantize(model)
    paring.calibrate(model, [images])
    return model.train()


def rows(rounds: int) -> Iterator[tuple[str, str, str, str]]:
    """The peers do not prune, and each runs in both memory layouts; the fastest of the four is the bar."""
    for case, (make, shape) in CASES.items():
        model, images = make(num_classes=10), torch.randn(shape)
        peers = {
            f"{name}, {label}": step_of(prepare(model, images), images, layout)
            for name, prepare in (("torch.ao FX", fx_qat), ("torchao PT2E", pt2e_qat))
            for label, layout in LAYOUTS.items()
        }
        own = step_of(ours(model, images), images)
        times = interleaved({**peers, "Paring": own}, rounds)
        best = min(peers, key=lambda name: statistics.median(times[name]))
        yield (
            f"2:4 and QAT step, {case}",
            f"{milliseconds(times['Paring'])}, {peak_megabytes(own):.0f} MB",
            f"{best}: {milliseconds(times[best])}, {peak_megabytes(peers[best]):.0f} MB",
            verdict(ratio(times[best], times["Paring"])),
        )
