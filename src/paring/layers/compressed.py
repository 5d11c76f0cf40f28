"""Layers with a slot for each method, in one fixed order:

weight -> mask -> BN scale -> weight quantizer -> conv or linear -> BN correction, bias

A slot is an attribute that is None until a method fills it. Pruning fills `mask`, folding a batch norm (BN) into the
layer fills `norm`, and quantization fills `weight_quantizer` and `input_quantizer`. A quantizer rounds a tensor to a
grid, whose values are whole "levels" times a scale. Its `rule` says where that scale comes from: "abs_max" takes it
from the tensor at hand, while "fixed" and "learned" store one that calibration has set. It rounds only while it is
`active`. Its `channels` is its number of scales if each output has its own, and otherwise None.

The slots see each weight as [outputs, inputs of one group, *kernel]. `transposed_if_needed` converts either way between
that layout and the parameter's, which has the inputs first in a layer such as a transposed conv.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.modules.conv import _ConvTransposeNd

from paring import migrations
from paring.formats.integers import MIN_SCALE, fake_quantize, round_through
from paring.graph.layouts import needs_plain_layout
from paring.graph.recomputation import repeatable
from paring.graph.weights import WEIGHTED, groups_of, per_channel, per_row, transposed_if_needed
from paring.layers.computed import advance, computed_weight, originals_of, source_of
from paring.layers.norm import FoldedBatchNorm, norm_scale, norm_shift
from paring.layers.quantizers.gates import along_channels
from paring.layers.quantizers.groups import BlockQuantizer
from paring.layers.quantizers.tensors import ActivationQuantizer, Quantizer

_MAX_BIAS_LEVEL = 2.0**30  # half of int32, which leaves the other half to the sum of products


class Deployed(NamedTuple):
    """Holds what a layer computes with in evaluation. A scale is None where the tensor is not on a grid."""

    weight: Tensor
    bias: Tensor | None
    weight_scale: Tensor | None = None
    bias_scale: Tensor | None = None


def per_input(layer: nn.Module, values: Tensor, weight: Tensor) -> Tensor:
    """Shape one value per input channel of `layer` to broadcast over its weight."""
    rows = values.reshape(groups_of(layer), -1)
    if len(rows) > 1:  # in a grouped conv, each output gets the values of its own group's inputs
        rows = rows.repeat_interleave(len(weight) // len(rows), 0)
    return rows.reshape(*rows.shape, *[1] * (weight.dim() - 2))


class CompressedLayer(nn.Module):
    """Adds the slots to a layer. With all of them empty the layer behaves as torch's own.

    Weights, masks and scales here are [outputs, inputs of one group, *kernel], also for a transposed conv.
    """

    has_slots = True  # lets code that cannot import this class recognise it
    weight_name, bias_name = "weight", "bias"
    mask: Tensor | None
    weight_quantizer: Quantizer | None
    smoothing: Tensor | None
    """A factor for each input channel. Before rounding, the input is divided by it and the weight is multiplied."""
    activations: nn.ModuleDict
    straight_through = False
    """Whether pruned weights get gradients too, so that they can come back."""
    float_bias = False
    """Whether the runtime adds the bias in float, after the integer product."""
    exposed = False
    """Whether other code reads `.weight`, which then gives the compressed weight instead of the parameter."""

    # These modules are registered elsewhere in the model, so they are set with `link`.
    norm: FoldedBatchNorm | None = None
    input_quantizer: ActivationQuantizer | None = None
    tied_to: "CompressedLayer | None" = None
    """An earlier layer with the same weight, which holds the mask of both."""

    def open_slots(self) -> None:
        """Add the empty slots. This stands for `__init__`, since a layer's class is swapped in place."""
        self.register_buffer("mask", None)
        self.register_buffer("smoothing", None)
        self.weight_quantizer = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.pickled_layer(state))  # type: ignore[no-untyped-call]

    def link(self, name: str, module: nn.Module | None) -> None:
        """Refer to a module without registering it as a child, since it is registered elsewhere."""
        self.__dict__[name] = module

    @property
    def holder(self) -> nn.Module:
        """Return the module that has the weight as a parameter: the layer itself, except in a `CompressedMatrix`."""
        return self

    @property
    def computed(self) -> bool:
        """Return whether torch reparametrizes the weight, which can then be masked and rounded but not written to."""
        return self.weight_name not in self.holder._parameters

    @property
    def can_be_refitted(self) -> bool:
        """Return whether a method such as GPTQ can record the layer's inputs, and write a better weight to it."""
        return isinstance(self, WEIGHTED) and not (self.exposed or self.computed or self.tied_to)

    @property
    def parameter(self) -> nn.Parameter:
        """Return the weight's parameter. For a computed weight, return the largest parameter that it comes from."""
        weight = next(iter(originals_of(self).values())) if self.computed else self.holder._parameters[self.weight_name]
        assert weight is not None
        return weight

    @property
    def raw_weight(self) -> Tensor:
        """Return the weight before any slot acts, as [outputs, inputs of one group, *kernel]."""
        return transposed_if_needed(self, computed_weight(self) if self.computed else self.parameter)

    @property
    def raw_bias(self) -> nn.Parameter | None:
        return self._parameters.get(self.bias_name)

    def write(self, weight: Tensor) -> None:
        """Overwrite the parameter with `weight`, which is laid out as `raw_weight` is."""
        assert not self.computed
        self.parameter.copy_(transposed_if_needed(self, weight))

    @property
    def live_mask(self) -> Tensor | None:
        """Return the mask that applies: the layer's own, or that of the layer that it is tied to."""
        return self.mask if self.tied_to is None else self.tied_to.mask

    def visible_weight(self) -> Any:
        """Return what other code gets when it reads the layer's weight attribute.

        An exposed layer gives its compressed weight. Any other layer gives its parameter or, if the weight is computed,
        the masked weight.
        """
        if self.computed and not self.exposed:
            return transposed_if_needed(self, self.masked_weight())
        # A direct call of `__getattr__` finds the parameter, where `getattr` could come back to the weight's property.
        raw: Any = self.parameter if self.computed else self.holder.__getattr__(self.weight_name)
        if not self.exposed or isinstance(raw, fx.Proxy):  # the parameter is a proxy while torch.fx traces
            return raw
        # `repeatable` keeps the range from being updated twice if activation checkpointing runs this again.
        with repeatable(raw, self.weight_quantizer):
            return transposed_if_needed(self, self.deployed(observe=True).weight).to(raw.dtype)

    def assign_weight(self, weight: Tensor) -> None:
        """Pass an assigned weight on to its parametrization, if it has one.

        Otherwise the assignment is ignored. torch's older hooks, such as `weight_norm`, assign the weight that they
        compute before each call, but `raw_weight` computes that weight by itself.
        """
        source = source_of(self)
        if isinstance(source, nn.Module):
            source.right_inverse(weight)  # type: ignore[operator]

    def operate(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply the layer's plain operation with this weight and bias. Convs and embeddings override it."""
        return F.linear(x, weight, bias)

    def _operate_rounded(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply the operation with a rounded weight and bias, which are float32, cast to the layer's precision."""
        dtype = self.parameter.dtype
        if dtype != torch.float32:
            weight = weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        return self.operate(x, weight, bias)

    def masked_weight(self) -> Tensor:
        """Return the weight times its mask. With `straight_through`, the gradient ignores the mask."""
        weight, mask = self.raw_weight, self.live_mask
        if mask is None:
            return weight
        # As bytes the mask converts in vector code, ten times as fast as `torch.where` on the CPU.
        masked = weight * (mask if torch.compiler.is_compiling() else mask.view(torch.uint8))
        return masked.detach() + (weight - weight.detach()) if self.straight_through else masked

    def smoothed(self, weight: Tensor) -> Tensor:
        """Multiply a weight by the smoothing factors. The product is what the weight quantizer rounds."""
        return weight if self.smoothing is None else weight * per_input(self, self.smoothing, weight)

    def unsmoothed(self, weight: Tensor) -> Tensor:
        """Undo `smoothed`."""
        return weight if self.smoothing is None else weight / per_input(self, self.smoothing, weight)

    def input_smoothing(self) -> Tensor:
        """Return the factors, to broadcast over the layer's input."""
        assert self.smoothing is not None
        return per_channel(self.smoothing, self)

    def quantized_input(self, x: Tensor) -> Tensor:
        """Return `x` after the input quantizer, which sees it divided by any smoothing factors."""
        if self.input_quantizer is None:
            return x
        if self.smoothing is None:
            return self.input_quantizer(x)  # type: ignore[no-any-return]
        factors = self.input_smoothing()
        return (self.input_quantizer(x * factors.reciprocal()) * factors).to(x.dtype)  # type: ignore[no-any-return]

    def _input_scale_for_bias(self) -> Tensor | None:
        """Return the input's scale if an integer runtime would hold this layer's bias in int32, and else None."""
        input_quantizer, weight_quantizer = self.input_quantizer, self.weight_quantizer
        if input_quantizer is None or weight_quantizer is None or self.float_bias:
            return None
        if input_quantizer.rule == "abs_max" or not input_quantizer.active:  # the input has no fixed scale
            return None
        return input_quantizer.scale().detach() if max(input_quantizer.bits, weight_quantizer.bits) <= 8 else None

    def deployed(self, *, observe: bool = False) -> Deployed:
        """Return the weight and bias that evaluation, reports and the export all use.

        With `observe`, a quantizer that is training also updates its range from the weight.
        """
        weight = self.masked_weight()
        bias: Tensor | None = self.raw_bias
        gain = None
        if self.norm is not None:
            gain = norm_scale(self.norm)  # the norm's factor for each channel: gamma / sigma
            weight = weight * per_row(gain, weight)
            bias = norm_shift(self.norm, gain, bias)
        quantizer = self.weight_quantizer
        if quantizer is None or not quantizer.active:
            return Deployed(weight, bias)

        # A `BlockQuantizer` has a scale and a zero point for each group of weights. They refer to the unfolded weight,
        # so the norm's gain is applied after the rounding.
        if isinstance(quantizer, BlockQuantizer):
            weight = self.masked_weight()
            factor = weight.new_ones(()) if gain is None else per_row(gain, weight)
            unfolded_scales, _zero_points = quantizer.blocks(weight)
            scales = (unfolded_scales * abs(factor)).clamp_min(MIN_SCALE)
            return Deployed(quantizer.rounded(weight) * factor, bias, scales)

        weight = self.smoothed(weight)
        if observe:
            quantizer.observe(weight)
        scale = quantizer.scale(weight)
        if gain is not None and quantizer.rule in ("learned", "fixed"):
            scale = (scale * gain.abs()).clamp_min(MIN_SCALE)  # stored scales refer to the unfolded weight
        # An integer runtime holds the bias in int32, with the input's scale times the weight's as its scale.
        bias_scale = None
        input_scale = None if bias is None else self._input_scale_for_bias()
        if bias is not None and input_scale is not None:
            bias = bias.float()
            least_scale = bias.detach().abs() / (input_scale * _MAX_BIAS_LEVEL)  # at which the bias still fits
            # A single scale, which has no axes, must be large enough for every output's bias.
            scale = torch.maximum(scale, least_scale if scale.dim() else least_scale.amax())
            bias_scale = scale.detach() * input_scale
            bias = round_through(bias, bias_scale)  # the gradient ignores this rounding
        rounded = quantizer.rounded_with(weight, per_row(scale, weight))
        return Deployed(self.unsmoothed(rounded), bias, scale, bias_scale)

    def _unfolded_weight(self, norm: FoldedBatchNorm) -> Tensor:
        """Return the rounded weight with no norm folded in, for a norm that then uses the batch's statistics.

        With one scale, the weight is folded, rounded and unfolded again: Q(W gamma / sigma) sigma / gamma. With a scale
        for each channel, folding would only multiply the scales, so this is Q(W).
        """
        weight, quantizer = self.masked_weight(), self.weight_quantizer
        if quantizer is None or not quantizer.active:
            return weight
        if quantizer.channels is not None:
            return self.unsmoothed(quantizer.rounded(self.smoothed(weight)))
        gain = per_row(norm_scale(norm).detach(), weight)
        folded = weight * gain
        has_gain = gain.abs() > 1e-12  # a gain of zero cannot be divided out again, so its row stays unrounded
        quantizer.observe(folded)
        return torch.where(has_gain, quantizer.rounded(folded) / torch.where(has_gain, gain, 1.0), weight)

    def _run_with_exact_fold(self, x: Tensor, norm: FoldedBatchNorm) -> Tensor:
        """Run the folded weight W', and correct its output to the batch's statistics mu_B and sigma_B.

        The result is conv(x, W') sigma / sigma_B + beta + gamma (b - mu_B) / sigma_B (Krishnamoorthi, 2018). Here sigma
        is the norm's running standard deviation, gamma and beta are its weight and bias, and b is the layer's bias.
        """
        sigma = (norm.running_var + norm.eps).sqrt()
        output = self._operate_rounded(x, self.deployed(observe=True).weight, bias=None)
        mean, variance = norm.observe(self.operate(x, self.masked_weight(), self.raw_bias))
        inverse_sigma_b = (variance + norm.eps).rsqrt()
        # The shift is built up to beta + gamma (b - mu_B) / sigma_B. Any of b, gamma and beta may be missing.
        shift = (-mean if self.raw_bias is None else self.raw_bias - mean) * inverse_sigma_b
        if norm.weight is not None:
            shift = shift * norm.weight
        if norm.bias is not None:
            shift = shift + norm.bias
        # This is shift + output x sigma / sigma_B, for each channel.
        result = torch.addcmul(along_channels(shift, output), output, along_channels(sigma * inverse_sigma_b, output))
        return result.to(self.parameter.dtype)

    def run(self, x: Tensor, quantized: bool) -> Tensor:
        """Run the forward pass through all slots. `quantized` says that `x` has passed the input quantizer."""
        x = x if quantized else self.quantized_input(x)
        if self.training and self.computed:
            advance(self)  # updates the parametrization's own state, as its forward pass would in training
        # Activation checkpointing runs this twice, and statistics and ranges must be updated only once.
        with repeatable(x, self.norm, self.weight_quantizer):
            return self._run(x)

    def _run(self, x: Tensor) -> Tensor:
        """Run the layer on a quantized input, in one of three ways that differ in how they treat a folded norm.

        A norm that uses its running statistics is simply part of the weight and bias. One that uses the batch's
        statistics either corrects the output of the folded weight (`exact`), or normalises that of the unfolded one.
        """
        norm = self.norm
        if norm is None or norm.frozen or not norm.training:
            deployed = self.deployed(observe=True)
            return self._operate_rounded(x, deployed.weight, deployed.bias)
        if norm.exact:
            return self._run_with_exact_fold(x, norm)
        return norm.normalise(self._operate_rounded(x, self._unfolded_weight(norm), self.raw_bias))


NamedLayers = dict[str, CompressedLayer]
"""Layers with slots, by their names in the model."""


class _Called(CompressedLayer):
    """A layer that the model calls, and whose forward is replaced by `run`.

    By contrast, `CompressedMatrix` and `CompressedAttention` mainly supply a weight for other code to compute with.
    """

    weight = property(CompressedLayer.visible_weight, CompressedLayer.assign_weight)

    def forward(self, input: Tensor, quantized: bool = False) -> Tensor:
        """Run the layer. `quantized` says that the input has been through `input_quantizer` already."""
        return self.run(input, quantized)


class _Conv(_Called):
    def operate(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._conv_forward(x, weight, bias)  # type: ignore[operator,no-any-return]


class CompressedConv1d(_Conv, nn.Conv1d):
    pass


class CompressedConv2d(_Conv, nn.Conv2d):
    def operate(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # On a CPU, torch's channels-last weight gradient is wrong for some convs. `needs_plain_layout` says which.
        if needs_plain_layout(self) and x.is_cpu and weight.requires_grad and torch.is_grad_enabled():
            x, weight = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (x, weight))
        return super().operate(x, weight, bias)


class CompressedConv3d(_Conv, nn.Conv3d):
    pass


class _Transposed(_Called, _ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None, quantized: bool = False) -> Tensor:  # type: ignore[override]
        """Run the layer with the output padding that `output_size` needs, which `operate` reads from the layer."""
        geometry: Any = self.stride, self.padding, self.kernel_size, len(self.kernel_size), self.dilation
        original_padding = self.output_padding
        self.output_padding = tuple(self._output_padding(input, output_size, *geometry))
        try:
            return self.run(input, quantized)
        finally:
            self.output_padding = original_padding

    def operate(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        output: Tensor = getattr(F, f"conv_transpose{len(self.kernel_size)}d")(
            x, transposed_if_needed(self, weight), bias, *settings
        )
        return output


class CompressedConvTranspose1d(_Transposed, nn.ConvTranspose1d):
    pass


class CompressedConvTranspose2d(_Transposed, nn.ConvTranspose2d):
    pass


class CompressedConvTranspose3d(_Transposed, nn.ConvTranspose3d):
    pass


class CompressedLinear(_Called, nn.Linear):
    def run(self, x: Tensor, quantized: bool) -> Tensor:
        # Unless the input is [batch, features], the norm works on another axis than the layer's outputs. A trace does
        # not show that, so the fold is undone here, for good.
        if self.norm is not None and x.dim() != 2:
            self.norm.alone = True  # from now on, the norm normalises by itself
            self.link("norm", None)
        return super().run(x, quantized)


class _Table(_Called):
    """Gives an embedding its slots. Each row has a scale, as each output of a linear layer has.

    An embedding that is tied to a linear layer takes that layer's weight.
    """

    embedding_dim: int
    padding_idx: int | None
    scale_grad_by_freq: bool
    sparse: bool

    def operate(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        sparse = self.sparse and weight.is_leaf  # a sparse gradient cannot pass through a mask or a rounding
        return F.embedding(x, weight, self.padding_idx, scale_grad_by_freq=self.scale_grad_by_freq, sparse=sparse)

    def _run(self, x: Tensor) -> Tensor:
        """Look the rows up. If each row has its own scale, round only the rows looked up, not the whole table."""
        quantizer = self.weight_quantizer
        # Take the usual way if the table is tied, or has no active quantizer with a scale for each row. A subclass such
        # as `BlockQuantizer` lays its scales out otherwise, hence the test of the exact type.
        if (
            self.tied_to is not None
            or type(quantizer) is not Quantizer
            or not quantizer.channels
            or not quantizer.active
        ):
            return super()._run(x)
        rows = self.operate(x.flatten(), self.masked_weight(), bias=None)
        if quantizer.rule == "abs_max":
            scale = quantizer.scale(rows)
        else:  # look the rows' stored scales up too
            scale = F.embedding(x.flatten(), quantizer.scale()[:, None])[:, 0]
        rounded = fake_quantize(rows, scale[:, None], *quantizer.bounds)
        return rounded.to(self.parameter.dtype).reshape(*x.shape, self.embedding_dim)

    def deployed(self, *, observe: bool = False) -> Deployed:
        if self.tied_to is None:
            return super().deployed(observe=observe)
        return self.tied_to.deployed(observe=observe)._replace(bias=None, bias_scale=None)


class CompressedEmbedding(_Table, nn.Embedding):
    pass


class CompressedEmbeddingBag(_Table, nn.EmbeddingBag):
    def forward(  # type: ignore[override]
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Look the rows up as an embedding does, and pool each bag of them."""
        rows = self.run(input, quantized=True)  # the input holds indices, which are not to be rounded
        # This is 1 for each row that counts, and 0 for padding.
        counted = torch.ones_like(rows[..., :1])
        if self.padding_idx is not None:
            counted = (input != self.padding_idx)[..., None].to(rows.dtype)
        if per_sample_weights is not None:
            rows = rows * per_sample_weights[..., None]

        def pooled(values: Tensor, mode: str) -> Tensor:
            if offsets is None:  # the input is [bags, indices in each]
                return values.amax(1) if mode == "max" else values.sum(1)
            # `values` serves as a table of which each row is looked up once, so that only the pooling is left.
            places = torch.arange(values.shape[0], device=values.device)
            return F.embedding_bag(places, values, offsets, mode=mode, include_last_offset=self.include_last_offset)

        if self.mode == "sum":
            return pooled(rows * counted, "sum")
        counts = pooled(counted, "sum")
        if self.mode == "mean":
            return pooled(rows * counted, "sum") / counts.clamp_min(1)
        largest = pooled(rows.masked_fill(counted == 0, torch.finfo(rows.dtype).min), "max")
        return largest.masked_fill(counts == 0, 0)  # an empty bag gives zeros


class CompressedMatrix(CompressedLayer):
    """Holds the slots for one weight of a module that has several, such as an LSTM. That module is the `owner`."""

    owner: nn.Module
    weight = property(CompressedLayer.visible_weight)

    def __init__(self, owner: nn.Module, weight_name: str) -> None:
        super().__init__()
        self.link("owner", owner)
        self.weight_name = weight_name

    @property
    def holder(self) -> nn.Module:
        return self.owner


class CompressedAttention(CompressedLayer, nn.MultiheadAttention):
    """Holds the slots for the packed query, key and value projection. `out_proj` is a linear layer of its own."""

    weight_name, bias_name = "in_proj_weight", "in_proj_bias"
    in_proj_weight = property(CompressedLayer.visible_weight)

    def project(self, x: Tensor, rows: slice) -> Tensor:
        """Apply these `rows` of the packed projection to `x`. The replacement forward `NarrowAttention` calls this."""
        x = self.quantized_input(x)
        with repeatable(x, self.weight_quantizer):
            # One attention may project in several slices. Only the first of them updates the weight's range.
            is_first_slice = rows.start is None or rows.start == 0
            weight, bias, *_ = self.deployed(observe=is_first_slice)
            return self._operate_rounded(x, weight[rows], None if bias is None else bias[rows])


COMPRESSED_TYPES: dict[type[nn.Module], type[CompressedLayer]] = {
    nn.Conv1d: CompressedConv1d,
    nn.Conv2d: CompressedConv2d,
    nn.Conv3d: CompressedConv3d,
    nn.ConvTranspose1d: CompressedConvTranspose1d,
    nn.ConvTranspose2d: CompressedConvTranspose2d,
    nn.ConvTranspose3d: CompressedConvTranspose3d,
    nn.Linear: CompressedLinear,
    nn.Embedding: CompressedEmbedding,
    nn.EmbeddingBag: CompressedEmbeddingBag,
    nn.MultiheadAttention: CompressedAttention,
}


def plain_type(layer: nn.Module) -> type[nn.Module]:
    """Return the torch class, among those that can be compressed, of which `layer` is an instance."""
    return next(base for base in COMPRESSED_TYPES if isinstance(layer, base))


def layer_at(model: nn.Module, name: str) -> CompressedLayer:
    """Return the submodule `name`, which must have slots."""
    layer = model.get_submodule(name)
    assert isinstance(layer, CompressedLayer)
    return layer


def refittable_layers(model: nn.Module) -> NamedLayers:
    """Return the layers whose weight a solver may replace: they can be refitted, and no layer is tied to them."""
    layers = compressed_layers(model)
    shared = {layer.tied_to for layer in layers.values()}
    return {name: layer for name, layer in layers.items() if layer.can_be_refitted and layer not in shared}


def compressed_layers(model: nn.Module) -> NamedLayers:
    return {name: module for name, module in model.named_modules() if isinstance(module, CompressedLayer)}


def masked_layers(model: nn.Module) -> NamedLayers:
    """Return the layers that hold a mask. A shared weight appears once."""
    return {name: layer for name, layer in compressed_layers(model).items() if layer.mask is not None}
