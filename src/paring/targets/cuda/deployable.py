"""Making a bfloat16 copy of a compressed model, in which each matrix product calls a GPU kernel of its own.

A compressed layer is an instance of a subclass of its torch class, which adds a pruning mask and quantizers. Its
"deployed" weight is the one after pruning and rounding. A `Product` holds such a weight as [outputs, inputs], with the
bias. A `KernelLinear` is the module that runs a product on one `Kernel`.

An attribute is set through `vars(layer)` to bypass `nn.Module`'s handling of parameters and submodules.
"""

from collections.abc import Collection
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
from paring.graph.trees import NamedTensors, map_floats
from paring.graph.weights import per_row, transposed_if_needed
from paring.layers.compressed import COMPRESSED_TYPES, CompressedLayer, CompressedMatrix, compressed_layers
from paring.layers.computed import source_of
from paring.layers.grids import is_matmul
from paring.layers.masks import Layers
from paring.layers.plain import folded_copy
from paring.layers.recipe import child_path
from paring.layers.watching import hooked
from paring.targets.cuda.kernels import BF16, Grid, Kernel, KernelLinear, Product
from paring.targets.cuda.runner import plain_operators

_ORIGINAL_CLASSES = tuple(COMPRESSED_TYPES)
_THIRDS = ("query", "key", "value")  # of an attention's input projection, in the order of its rows


def _product_of(layer: CompressedLayer) -> Product:
    """Return the weight and the bias of the layer's matrix product.

    If both the weight and the input are quantized, it also has a `Grid`: the 8-bit weights, with the scales.
    """
    weight, bias, scale, _ = layer.deployed()
    weight = weight.flatten(1)
    quantizer = layer.input_quantizer
    grid = None
    if scale is not None and quantizer is not None and quantizer.active:
        scales = per_row(scale, weight).expand(len(weight), 1)  # [outputs, 1], even if all rows share one scale
        input_scale = quantizer.scale()
        levels = ROUNDINGS[quantizer.format](layer.smoothed(weight) / scales)
        # Smoothing multiplies each of the weight's columns by a factor, so the input must be divided by that factor.
        divisors = input_scale if layer.smoothing is None else input_scale * layer.smoothing
        grid = Grid(
            quantizer.format,
            levels,
            input_factors=divisors.reciprocal(),
            input_bounds=quantizer.bounds,
            output_scales=scales[:, 0] * input_scale,
        )
    # `live_mask` is the layer's pruning mask, or that of the layer whose weight it shares.
    sparse = layer.live_mask is not None and check_sparsity(weight, n=2, m=4)
    return Product(weight, None if bias is None else bias.detach(), grid, sparse)


def _products_of(layers: Layers) -> dict[str, Product]:
    """Return the product of each layer that is to call a kernel.

    A pruned or quantized matrix product gets a kernel, unless another module reads its weight. A pruned or quantized
    attention gets one for its input projection and one for its output projection.
    """
    names = set()
    for name, layer in layers.items():
        if is_matmul(layer) and (layer.live_mask is not None or layer.weight_quantizer is not None):
            if isinstance(layer, nn.MultiheadAttention):
                names |= {name, child_path(name, "out_proj")}
            elif not layer.exposed:  # "exposed" means that another module reads its weight
                names.add(name)
    return {name: _product_of(layer) for name, layer in layers.items() if name in names}


def _with_outputs(product: Product, outputs: slice) -> Product:
    """Return the product that gives only these outputs."""
    grid = product.grid
    if grid is not None:
        grid = replace(grid, levels=grid.levels[outputs], output_scales=grid.output_scales[outputs])
    return Product(
        product.weight[outputs],
        bias=None if product.bias is None else product.bias[outputs],
        grid=grid,
        sparse=product.sparse,
    )


def _linear(layer: Any, input: Tensor) -> Any:
    return layer.product(input)  # `Deployment._install` gives the layer this child


def _pointwise_conv(layer: Any, input: Any) -> Any:
    """Run a 1x1 conv as a linear layer over the channels."""
    channel_axis = -1 - len(layer.stride)  # the axis before the spatial ones, each of which has a stride
    steps = [slice(None, None, step) for step in layer.stride]
    strided = input[..., *steps]  # such as `input[..., ::2, ::2]`
    return layer.product(strided.movedim(channel_axis, -1)).movedim(-1, channel_axis)


def _projection(layer: nn.Module, x: Tensor, rows: slice) -> Any:
    """Apply these `rows` of an attention's input projection: all of them, or the query's, key's or value's third."""
    # A third's first row, divided by its number of rows, is its index from 0 to 2.
    part = "product" if rows.start is None else _THIRDS[rows.start // (rows.stop - rows.start)]
    return layer.get_submodule(part)(x)


def _in_bfloat16(_: nn.Module, args: Any) -> Any:
    """Cast a module's float arguments to bfloat16. This is a forward pre-hook."""
    return map_floats(Tensor.bfloat16, args)


def _use_fused_attention(model: nn.Module) -> None:
    """Switch attention to the fused kernel, which users run.

    timm's and transformers' models are built with plain attention, for tracing.
    """
    for module in model.modules():
        if isinstance(getattr(module, "fused_attn", None), bool):  # this attribute is timm's
            vars(module)["fused_attn"] = True
        # transformers calls torch's fused kernel "sdpa".
        if getattr(module, "_supports_sdpa", False) and hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("sdpa")  # type: ignore[operator]


def _restore_class(layer: Any) -> None:
    """Turn a compressed layer back into its original class, in place.

    It loses its mask, its quantizers, its folded norm, its weight and its bias.
    """
    weight_hook = source_of(layer)  # what computes the weight, if anything does, such as the hook of `weight_norm`
    for key, hook in list(layer._forward_pre_hooks.items()):
        if hook is weight_hook:
            del layer._forward_pre_hooks[key]
    # The original class is the nearest base that is a kind of torch layer, and is not itself compressed.
    for base in type(layer).__mro__:
        if issubclass(base, _ORIGINAL_CLASSES) and not issubclass(base, CompressedLayer):
            layer.__class__ = base
            break
    layer._parameters.clear()
    layer._buffers.clear()
    for name in layer._modules.keys() - {"out_proj"}:  # an attention's output projection is a child of the original too
        del layer._modules[name]
    for name in ("norm", "input_quantizer", "tied_to"):
        vars(layer).pop(name, None)


def _make_plain(layers: Layers, with_kernels: Collection[str]) -> None:
    """Turn compressed layers into plain ones that hold their deployed weights.

    The layers named in `with_kernels` get only a placeholder, since their kernels will hold the weights.
    """
    deployed = {name: layer.deployed() for name, layer in layers.items()}
    # Tied layers share one weight, which one of them owns. This has each new weight by its owner.
    tied: dict[nn.Module, nn.Parameter] = {}
    for name, layer in layers.items():
        weight = transposed_if_needed(layer, deployed[name].weight).bfloat16()
        bias = deployed[name].bias
        # These are read first, since the layer loses them with its compressed class.
        weight_name, bias_name = layer.weight_name, layer.bias_name
        owner = layer.tied_to or layer
        _restore_class(layer)
        if name in with_kernels:
            # A parent may still look at the weight's shape and type. One zero, expanded, has both and takes no memory.
            vars(layer).update({weight_name: weight.new_zeros(()).expand_as(weight), bias_name: None})
        else:
            parameter = nn.Parameter(weight.contiguous())
            if parameter.dim() <= 2:  # tied layers share one parameter again, if their weight is a matrix
                parameter = tied.setdefault(owner, parameter)
            layer.register_parameter(weight_name, parameter)
            layer.register_parameter(bias_name, None if bias is None else nn.Parameter(bias.bfloat16()))


def _cast_to_bfloat16(model: nn.Module) -> None:
    """Cast the model's state and its layers' inputs. Derived buffers, such as rotary frequencies, keep their type."""
    for tensor in model.state_dict(keep_vars=True).values():
        if tensor.is_floating_point():
            tensor.data = tensor.data.bfloat16()
    for module in model.modules():
        # A float32 constant in the forward would otherwise reach a layer whose weights are in 16 bits.
        if list(module.parameters(recurse=False)) and not any(module.children()):  # a leaf with weights
            module.register_forward_pre_hook(_in_bfloat16)


class Deployment:
    """Makes the bfloat16 copy of a model, and holds it as `model`.

    `products` has the copy's matrix products by their paths, and `rows` has the number of input rows that each of them
    multiplies for `batch`. A product that `batch` never reaches is removed.
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module, example: Inputs, batch: Inputs, device: torch.device) -> None:
        self.model = folded_copy(model, example).to(device)  # with batch norms folded into their convs
        # A `CompressedMatrix` is no layer, but stands for one weight of a module that has several, such as an LSTM.
        layers = {
            name: layer
            for name, layer in compressed_layers(self.model).items()
            if not isinstance(layer, CompressedMatrix)
        }
        products = _products_of(layers)
        _make_plain(layers, products)
        _cast_to_bfloat16(self.model)
        self.model.requires_grad_(False)
        _use_fused_attention(self.model)
        self.products: dict[str, Product] = {}
        self.kernels: dict[str, Kernel] = {}
        """The kernel that has been chosen for each product."""
        for name, product in products.items():
            self._install(name, layers[name], product)
        self.rows = self._count_rows(batch)
        for unused in self.products.keys() - self.rows.keys():
            parent, _, part = unused.rpartition(".")
            del self.products[unused]
            del self.model.get_submodule(parent)._modules[part]

    def _install(self, name: str, layer: nn.Module, product: Product) -> None:
        """Have the layer call a bfloat16 kernel. An attention also gets one for each third of its projection."""
        parts = {"product": product}
        if isinstance(layer, nn.MultiheadAttention):
            width = len(product.weight) // 3
            parts |= {part: _with_outputs(product, slice(i * width, (i + 1) * width)) for i, part in enumerate(_THIRDS)}
            # Unlike torch's forward, `NarrowAttention` calls `project` and `out_proj`, and does not read the weights.
            vars(layer).update(forward=NarrowAttention(layer), project=partial(_projection, layer))
        else:
            vars(layer)["forward"] = partial(_linear if isinstance(layer, nn.Linear) else _pointwise_conv, layer)
        for part, part_product in parts.items():
            self.products[child_path(name, part)] = part_product
            layer.add_module(part, KernelLinear(part_product, Kernel(BF16)))

    def _count_rows(self, batch: Inputs) -> dict[str, int]:
        """Return the most rows that each product multiplies for `batch`. One that never runs has no entry."""
        rows: dict[str, int] = {}

        def count(path: str, _: nn.Module, args: Any, output: Tensor) -> None:
            rows[path] = max(rows.get(path, 0), output.shape[:-1].numel())

        hooks = {self.model.get_submodule(path): partial(count, path) for path in self.products}
        # `plain_operators` lets the products run without a GPU.
        with hooked(hooks), plain_operators():  # type: ignore[no-untyped-call]
            call(self.model, map_floats(Tensor.bfloat16, batch))
        return rows

    def use(self, path: str, kernel: Kernel) -> None:
        """Have this product call this kernel."""
        self.kernels[path] = kernel
        self.model.set_submodule(path, KernelLinear(self.products[path], kernel))

    def nonzeros(self) -> NamedTensors:
        """Return where each stored weight is not zero. A 1x1 conv's result has the shape of the conv's weight."""
        masks = {name: (tensor != 0).cpu() for name, tensor in self.model.named_parameters() if tensor.dim() > 1}
        for path in self.products:
            layer = self.model.get_submodule(path.rpartition(".")[0])
            linear = self.model.get_submodule(path)
            assert isinstance(linear, KernelLinear)
            masks[path] = linear.nonzeros().reshape(linear.outputs, linear.inputs, *getattr(layer, "kernel_size", ()))
        return masks
