"""Conv, linear and attention layers with a slot for each method, in one fixed order:

weight -> mask -> BN scale -> weight quantizer -> conv or linear -> BN correction, bias
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from paring.layers.norm import FoldedBatchNorm, norm_scale, norm_shift
from paring.quantization.blocks import BlockQuantizer
from paring.quantization.grid import MIN_STEP, fake_quantize, round_through
from paring.quantization.quantizers import ActivationQuantizer, Quantizer
from paring.recomputation import repeatable

_MAX_BIAS_LEVEL = 2.0**30  # half of int32, which leaves the other half to the sum of products


class Deployed(NamedTuple):
    """What a layer computes with in evaluation. A step is None where the tensor is not on a grid."""

    weight: Tensor
    bias: Tensor | None
    weight_step: Tensor | None = None
    bias_step: Tensor | None = None


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value per output channel (or one in all) to broadcast over a weight."""
    return values.reshape(-1, *[1] * (like.dim() - 1))


class CompressedLayer(nn.Module):
    """The slots. With all of them empty the layer behaves as torch's own."""

    has_slots = True
    weight_name, bias_name = "weight", "bias"
    mask: Tensor | None
    weight_quantizer: Quantizer | None
    activations: nn.ModuleDict
    straight_through = False
    """Pruned weights get gradients too, so that they can come back."""
    float_bias = False
    """The target adds the bias in float, after the integer product."""
    exposed = False
    """Other code reads `.weight`, which therefore gives the compressed weight instead of the parameter."""

    # Registered elsewhere in the model, and set with `link`.
    norm: FoldedBatchNorm | None = None
    input_quantizer: ActivationQuantizer | None = None
    twin: "CompressedLayer | None" = None
    """An earlier layer with the same weight, which holds the mask of both."""

    def open_slots(self) -> None:
        self.register_buffer("mask", None)
        self.weight_quantizer = None

    def link(self, name: str, module: nn.Module | None) -> None:
        self.__dict__[name] = module

    @property
    def raw_weight(self) -> nn.Parameter:
        weight = self._parameters[self.weight_name]
        assert weight is not None
        return weight

    @property
    def raw_bias(self) -> nn.Parameter | None:
        return self._parameters[self.bias_name]

    @property
    def live_mask(self) -> Tensor | None:
        return self.mask if self.twin is None else self.twin.mask

    def visible_weight(self) -> Any:
        raw: Any = self.__getattr__(self.weight_name)  # a proxy while torch.fx traces
        if not self.exposed or isinstance(raw, fx.Proxy):
            return raw
        with repeatable(raw, self.weight_quantizer):
            return self.deployed(observe=True).weight.to(raw.dtype)

    def operate(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The plain conv or linear operation."""
        raise NotImplementedError

    def _operate_rounded(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Grids are computed in float32, whatever precision the layer has."""
        if (dtype := self.raw_weight.dtype) != torch.float32:
            weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        return self.operate(x, weight, bias)

    def masked_weight(self) -> Tensor:
        weight, mask = self.raw_weight, self.live_mask
        if mask is None:
            return weight
        # As bytes the mask converts in vector code, ten times as fast as `torch.where` on the CPU.
        masked = weight * (mask if torch.compiler.is_compiling() else mask.view(torch.uint8))
        return masked.detach() + (weight - weight.detach()) if self.straight_through else masked

    def _input_step(self) -> Tensor | None:
        """The input's step, if an integer runtime would hold this layer's bias in int32."""
        source, quantizer = self.input_quantizer, self.weight_quantizer
        if source is None or quantizer is None or self.float_bias or source.rule == "abs_max" or not source.active:
            return None
        return source.step().detach() if max(source.bits, quantizer.bits) <= 8 else None

    def deployed(self, *, observe: bool = False) -> Deployed:
        """The weight and bias that evaluation, reports and the export all use."""
        weight: Tensor = self.masked_weight()
        bias: Tensor | None = self.raw_bias
        scale, quantizer = None, self.weight_quantizer
        if self.norm is not None:
            scale = norm_scale(self.norm)
            weight, bias = weight * per_row(scale, weight), norm_shift(self.norm, scale, bias)
        if quantizer is None or not quantizer.active:
            return Deployed(weight, bias)

        if isinstance(quantizer, BlockQuantizer):
            weight = self.masked_weight()
            factor = weight.new_ones(()) if scale is None else per_row(scale, weight)
            steps = (quantizer.blocks(weight)[0] * abs(factor)).clamp_min(MIN_STEP)
            return Deployed(quantizer.rounded(weight) * factor, bias, steps)
        if observe:
            quantizer.observe(weight)
        step, bias_step = quantizer.step(weight), None
        if scale is not None and quantizer.rule in ("learned", "fixed"):
            step = (step * scale.abs()).clamp_min(MIN_STEP)  # stored steps refer to the unfolded weight
        if bias is not None and (input_step := self._input_step()) is not None:
            bias = bias.float()
            floor = bias.detach().abs() / (input_step * _MAX_BIAS_LEVEL)
            step = torch.maximum(step, floor if step.dim() else floor.amax())
            bias_step = step.detach() * input_step
            bias = round_through(bias, bias_step)
        return Deployed(fake_quantize(weight, per_row(step, weight), *quantizer.bounds), bias, step, bias_step)

    def _unfolded_weight(self, norm: FoldedBatchNorm) -> Tensor:
        """Q(W gamma / sigma) sigma / gamma. With a step for each channel that is simply Q(W)."""
        weight, quantizer = self.masked_weight(), self.weight_quantizer
        if quantizer is None or not quantizer.active:
            return weight
        if quantizer.channels is not None:
            return quantizer.rounded(weight)
        scale = per_row(norm_scale(norm).detach(), weight)
        folded, usable = weight * scale, scale.abs() > 1e-12
        quantizer.observe(folded)
        rounded = fake_quantize(folded, quantizer.step(folded), *quantizer.bounds)
        return torch.where(usable, rounded / torch.where(usable, scale, 1.0), weight)

    def _exact(self, x: Tensor, norm: FoldedBatchNorm) -> Tensor:
        """conv(x, W') sigma / sigma_B + beta + gamma (b - mu_B) / sigma_B (Krishnamoorthi, 2018)."""
        assert norm.running_var is not None
        sigma = (norm.running_var + norm.eps).sqrt()
        output = self._operate_rounded(x, self.deployed(observe=True).weight, None)
        mean, variance = norm.observe(self.operate(x, self.masked_weight(), self.raw_bias))
        inverse = (variance + norm.eps).rsqrt()
        shift = (-mean if self.raw_bias is None else self.raw_bias - mean) * inverse
        if norm.weight is not None:
            shift = shift * norm.weight
        if norm.bias is not None:
            shift = shift + norm.bias
        shape = (-1, *[1] * (output.dim() - 2))
        result = torch.addcmul(shift.reshape(shape), output, (sigma * inverse).reshape(shape))
        return result.to(self.raw_weight.dtype)

    def run(self, x: Tensor, quantized: bool) -> Tensor:
        if self.input_quantizer is not None and not quantized:
            x = self.input_quantizer(x)
        with repeatable(x, self.norm, self.weight_quantizer):
            return self._run(x)

    def _run(self, x: Tensor) -> Tensor:
        norm = self.norm
        if norm is None or norm.frozen or not norm.training:
            deployed = self.deployed(observe=True)
            return self._operate_rounded(x, deployed.weight, deployed.bias)
        if norm.exact:
            return self._exact(x, norm)
        return norm.normalise(self._operate_rounded(x, self._unfolded_weight(norm), self.raw_bias))


class _Called(CompressedLayer):
    weight = property(CompressedLayer.visible_weight)

    def forward(self, input: Tensor, quantized: bool = False) -> Tensor:
        """`quantized` says that the input has been through `input_quantizer` already."""
        return self.run(input, quantized)


class CompressedConv1d(_Called, nn.Conv1d):
    def operate(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output: Tensor = self._conv_forward(x, weight, bias)
        return output


class CompressedConv2d(_Called, nn.Conv2d):
    def operate(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output: Tensor = self._conv_forward(x, weight, bias)
        return output


class CompressedLinear(_Called, nn.Linear):
    def operate(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)


class CompressedAttention(CompressedLayer, nn.MultiheadAttention):
    """The packed query, key and value projection. `out_proj` is a linear layer of its own."""

    weight_name, bias_name = "in_proj_weight", "in_proj_bias"
    in_proj_weight = property(CompressedLayer.visible_weight)


COMPRESSED_TYPES: dict[type[nn.Module], type[CompressedLayer]] = {
    nn.Conv1d: CompressedConv1d,
    nn.Conv2d: CompressedConv2d,
    nn.Linear: CompressedLinear,
    nn.MultiheadAttention: CompressedAttention,
}


def plain_type(layer: nn.Module) -> type[nn.Module]:
    return next(base for base in COMPRESSED_TYPES if isinstance(layer, base))


def compressed_layers(model: nn.Module) -> dict[str, CompressedLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, CompressedLayer)}


def masked_layers(model: nn.Module) -> dict[str, CompressedLayer]:
    """The layers that hold a mask. A shared weight appears once."""
    return {name: layer for name, layer in compressed_layers(model).items() if layer.mask is not None}
