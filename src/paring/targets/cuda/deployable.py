"""A bfloat16 copy of a compressed model in which each matrix product calls a kernel of its own."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paring.formats.nm import check_sparsity
from paring.formats.numbers import ROUNDINGS
from paring.graph.calls import call
from paring.graph.channels.attention import NarrowAttention
from paring.graph.inputs import Inputs
from paring.graph.trees import map_tensors
from paring.graph.weights import turned
from paring.layers.compressed import COMPRESSED_TYPES, CompressedLayer, CompressedMatrix, compressed_layers, per_row
from paring.layers.computed import source_of
from paring.layers.grids import is_product
from paring.layers.plain import folded_copy
from paring.targets.cuda.kernels import BF16, Grid, Kernel, KernelLinear, Product
from paring.targets.cuda.runner import plain_operators

_LAYERS = tuple(COMPRESSED_TYPES)
_PARTS = ("query", "key", "value")


def _product_of(layer: CompressedLayer) -> Product:
    weight, bias, scale, _ = layer.deployed()
    weight, source, grid = weight.flatten(1), layer.input_quantizer, None
    if scale is not None and source is not None and source.active:
        scales, input_scale = per_row(scale, weight).expand(len(weight), 1), source.scale()
        levels = layer.smoothed(weight) / scales
        factors = (input_scale if layer.smoothing is None else input_scale * layer.smoothing).reciprocal()
        grid = Grid(source.format, ROUNDINGS[source.format](levels), factors, source.bounds, scales[:, 0] * input_scale)
    sparse = layer.live_mask is not None and check_sparsity(weight, 2, 4)
    return Product(weight, None if bias is None else bias.detach(), grid, sparse)


def _rows_of(product: Product, rows: slice) -> Product:
    grid = product.grid and replace(
        product.grid, levels=product.grid.levels[rows], output_scales=product.grid.output_scales[rows]
    )
    return Product(product.weight[rows], None if product.bias is None else product.bias[rows], grid, product.sparse)


def _part_of(rows: slice) -> str:
    """The name under which an attention holds these rows of its packed projection."""
    return "product" if rows.start is None else _PARTS[rows.start // (rows.stop - rows.start)]


def _linear(layer: nn.Module, input: Tensor) -> Any:
    return layer.get_submodule("product")(input)


def _pointwise_conv(layer: Any, input: Any) -> Any:
    axis = -1 - len(layer.stride)
    strided = input[(..., *(slice(None, None, step) for step in layer.stride))]
    return layer.product(strided.movedim(axis, -1)).movedim(-1, axis)


def _projection(layer: nn.Module, x: Tensor, rows: slice) -> Any:
    return layer.get_submodule(_part_of(rows))(x)


def _halved(_: nn.Module, args: Any) -> Any:
    """A float32 constant in the forward would otherwise reach a layer whose weights are in 16 bits."""
    return map_tensors(lambda _, x: x.bfloat16() if x.is_floating_point() else x, args)


def _use_fused_attention(model: nn.Module) -> None:
    """timm's and transformers' models are built with plain attention, for tracing. Users run the fused kernel."""
    for module in model.modules():
        if isinstance(getattr(module, "fused_attn", None), bool):
            vars(module)["fused_attn"] = True
        if getattr(module, "_supports_sdpa", False) and hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("sdpa")  # type: ignore[operator]


def _close_slots(layer: Any) -> None:
    """Give the layer its own class back, with no weight."""
    source = source_of(layer)
    for key in [key for key, hook in layer._forward_pre_hooks.items() if hook is source]:
        del layer._forward_pre_hooks[key]
    layer.__class__ = next(
        kind for kind in type(layer).__mro__ if issubclass(kind, _LAYERS) and not issubclass(kind, CompressedLayer)
    )
    layer._parameters.clear()
    layer._buffers.clear()
    for name in layer._modules.keys() - {"out_proj"}:
        del layer._modules[name]
    for name in ("norm", "input_quantizer", "twin"):
        vars(layer).pop(name, None)


class Deployment:
    """The model's products, by their paths in the copy, with the rows that each multiplies for `batch`."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, example: Inputs, batch: Inputs, device: torch.device) -> None:
        self.model = twin = folded_copy(model, example).to(device)
        layers = {n: m for n, m in compressed_layers(twin).items() if not isinstance(m, CompressedMatrix)}
        compressed = {
            name: layer
            for name, layer in layers.items()
            if is_product(layer) and (layer.live_mask is not None or layer.weight_quantizer is not None)
        }
        attentions = [name for name, layer in compressed.items() if isinstance(layer, nn.MultiheadAttention)]
        opened = {*attentions, *(f"{name}.out_proj".lstrip(".") for name in attentions)}
        products = {n: _product_of(m) for n, m in layers.items() if n in opened or (n in compressed and not m.exposed)}
        weights, shared = {name: layer.deployed() for name, layer in layers.items()}, dict[int, nn.Parameter]()
        for name, layer in layers.items():
            weight, bias = turned(layer, weights[name].weight).bfloat16(), weights[name].bias
            weight_name, bias_name, owner = layer.weight_name, layer.bias_name, id(layer.twin or layer)
            _close_slots(layer)
            if name in products:  # a parent may still look at the weight's shape and type
                vars(layer).update({weight_name: weight.new_zeros(()).expand_as(weight), bias_name: None})
            else:
                own = nn.Parameter(weight.contiguous())
                layer.register_parameter(weight_name, own if own.dim() > 2 else shared.setdefault(owner, own))
                layer.register_parameter(bias_name, None if bias is None else nn.Parameter(bias.bfloat16()))
        for tensor in twin.state_dict(keep_vars=True).values():  # not the derived buffers, such as rotary frequencies
            tensor.data = tensor.data.bfloat16() if tensor.is_floating_point() else tensor.data
        for module in (module for module in twin.modules() if any(True for _ in module.parameters(recurse=False))):
            if not any(module.children()):
                module.register_forward_pre_hook(_halved)
        _use_fused_attention(twin.requires_grad_(False))
        self.products: dict[str, Product] = {}
        for name, product in products.items():
            self._install(name, layers[name], product)
        self.rows = self._count_rows(batch)
        for path in self.products.keys() - self.rows.keys():
            owner_path, _, part = path.rpartition(".")
            del self.products[path], twin.get_submodule(owner_path)._modules[part]

    def _install(self, name: str, layer: nn.Module, product: Product) -> None:
        parts = {"product": product}
        if isinstance(layer, nn.MultiheadAttention):
            width = len(product.weight) // 3
            parts |= {part: _rows_of(product, slice(i * width, (i + 1) * width)) for i, part in enumerate(_PARTS)}
            vars(layer).update(forward=NarrowAttention(layer), project=partial(_projection, layer))
        else:
            vars(layer)["forward"] = partial(_linear if isinstance(layer, nn.Linear) else _pointwise_conv, layer)
        for part, own in parts.items():
            self.products[f"{name}.{part}".lstrip(".")] = own
            layer.add_module(part, KernelLinear(own, Kernel(BF16)))

    def _count_rows(self, batch: Inputs) -> dict[str, int]:
        rows: dict[str, int] = {}
        with ExitStack() as hooks, plain_operators():
            for path in self.products:

                def count(_: nn.Module, args: Any, path: str = path) -> None:
                    rows[path] = max(rows.get(path, 0), args[0].shape[:-1].numel())

                hooks.enter_context(self.model.get_submodule(path).register_forward_pre_hook(count))
            call(self.model, _halved(self.model, batch))
        return rows

    def with_kernels(self, kernels: Mapping[str, Kernel]) -> nn.Module:
        """The copy, in which each product now has the kernel that is named for it."""
        for path, kernel in kernels.items():
            if self.model.get_submodule(path).kernel != kernel:
                self.model.set_submodule(path, KernelLinear(self.products[path], kernel))
        return self.model

    def nonzeros(self) -> dict[str, Tensor]:
        """Where each stored weight is not zero."""
        found = {name: (tensor != 0).cpu() for name, tensor in self.model.named_parameters() if tensor.dim() > 1}
        for path in self.products:
            layer, kernel = self.model.get_submodule(path.rpartition(".")[0]), self.model.get_submodule(path)
            assert isinstance(kernel, KernelLinear)
            found[path] = kernel.nonzeros().reshape(kernel.outputs, kernel.inputs, *getattr(layer, "kernel_size", ()))
        return found
