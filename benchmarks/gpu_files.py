"""The contestants that run a model on a GPU: Paring's files, and torchao's FP8. Their weights are random."""

from functools import partial

import torch
from contest import DEVICE, Turn
from torch import Tensor, nn

import paring
from paring.plugins.registry import TARGETS
from paring.targets.backend import backend_of
from paring.targets.cuda import backend as cuda_target
from paring.targets.cuda import device as gpu
from paring.targets.graphs import ExportOptions, Graph

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
SMALL_LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
SECONDS = 2.0  # of timing, for each contestant


class Blocks(nn.Module):
    """Two blocks behind an embedding of a few tokens, and no head."""

    def __init__(self, sizes: dict[str, int]) -> None:
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        self.inner = LlamaModel(LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.inner(tokens).last_hidden_state

    def use_causal_kernel(self) -> None:
        """Drop the mask, as Paring's files do. transformers builds none for an attention of another name."""
        from transformers import AttentionInterface

        AttentionInterface.register("without_mask", AttentionInterface()["sdpa"])
        self.inner.set_attn_implementation("without_mask")


def model_and_batch(name: str, small: bool) -> tuple[nn.Module, Tensor]:
    import timm

    with DEVICE:
        if name == "llama":
            return Blocks(SMALL_LLAMA if small else LLAMA).eval(), torch.randint(256, (4, 32 if small else 2048))
        if small:
            return timm.create_model("test_vit").eval(), torch.randn(4, 3, 160, 160)
        return timm.create_model("vit_large_patch16_224").eval(), torch.randn(64, 3, 224, 224)


@torch.no_grad()
def torchao_fp8(name: str, granularity: str, turn: Turn) -> None:
    """torchao's FP8 is its fastest setting on these models. It is compiled and replayed as Paring's files are."""
    from torchao import quantization as ao

    model, x = model_and_batch(name, turn.small)
    if isinstance(model, Blocks):
        model.use_causal_kernel()
    setting = ao.Float8DynamicActivationFloat8WeightConfig(granularity=getattr(ao, granularity)())
    ao.quantize_(model.bfloat16(), setting, lambda m, _: isinstance(m, nn.Linear) and m.out_features % 16 == 0)
    call = partial(gpu.compiled(model), x.bfloat16() if x.is_floating_point() else x)
    call()
    turn.take()
    turn.finish({"ms": gpu.timed([call], SECONDS)[0].ms})


def paring_file(name: str, format: str, turn: Turn) -> None:
    """Time the file with 2:4 sparsity and this 8-bit format, or for `bf16` the dense file."""
    kernel_times = cuda_target.kernel_times

    def kernel_times_alone(*arguments: object) -> dict:
        with turn.gpu_lock:
            return kernel_times(*arguments)

    cuda_target.kernel_times = kernel_times_alone
    model, x = model_and_batch(name, turn.small)
    if format != "bf16":
        scales = "abs_max" if format == "fp8" else "channel_wise_abs_max"
        paring.prune_nm(model, example_input=x[:2], layer_types=["Linear"])
        paring.quantize(model, example_input=x[:2], runtime="cuda", format=format, weight_quantize_type=scales)
        paring.calibrate(model, [x[:2]])
    backend, path = backend_of(TARGETS["cuda"]), turn.folder / f"{turn.name}.pt2"
    written = backend.write_graph(Graph(model, x[:2], ExportOptions(batch_size=len(x))), path)
    file = backend.open_graph(path)
    file.compile()
    call = partial(file.run, file.feed(x))
    call()
    turn.take()
    turn.finish({"ms": gpu.timed([call], SECONDS)[0].ms, **written.figures})
