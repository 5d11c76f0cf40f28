"""Making the weight matrices of an RNN, LSTM or GRU compressible.

Each matrix gets a layer of its own, which holds its mask and its quantizer. For example, the layer `lstm.ih_l0` stands
for the parameter `lstm.weight_ih_l0`.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from paring.layers.compressed import CompressedMatrix

RECURRENT = (nn.RNNBase, nn.RNNCellBase)


def matrices_of(module: nn.Module) -> dict[str, CompressedMatrix]:
    """Return a new layer for each of the module's matrices. Only `install_matrix` adds such a layer to the module."""
    names = [name for name, p in module.named_parameters(recurse=False) if name.startswith("weight_") and p.dim() == 2]
    return {name.removeprefix("weight_"): CompressedMatrix(module, name) for name in names}


@dataclass(eq=False)
class RecurrentForward:
    """Stands in as the module's `forward`. It runs torch's forward with the compressed matrices as the parameters."""

    module: nn.Module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        original_parameters = dict(module._parameters)
        layers = [child for child in module.children() if isinstance(child, CompressedMatrix)]
        # `visible_weight` is the matrix after its mask and its quantizer.
        module._parameters.update({layer.weight_name: layer.visible_weight() for layer in layers})
        try:
            return type(module).forward(module, *args, **kwargs)
        finally:
            module._parameters.update(original_parameters)
            if isinstance(module, nn.RNNBase):  # it keeps a list of its weights, which must have the originals again
                module._update_flat_weights()


def install_matrix(module: nn.Module, name: str) -> CompressedMatrix:
    """Add the layer for the matrix `name` to `module`, and return it."""
    layer = matrices_of(module)[name].train(module.training)
    module.add_module(name, layer)
    module.forward = RecurrentForward(module)
    return layer
