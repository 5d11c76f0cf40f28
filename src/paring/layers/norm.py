"""A batch norm that is folded: the layer before it applies its scale and shift.

A batch norm computes gamma (x - mu) / sigma + beta. gamma and beta are its weight and bias, and mu and sigma are the
mean and the standard deviation of x. A norm's "tail" is the dropout and activation that timm's norms run after that.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from paring.graph.calls import evaluating, same_output


def is_frozen_norm(module: nn.Module) -> bool:
    """Return whether `module` is torchvision's `FrozenBatchNorm2d` or one of the many copies of that class.

    Such a module is known by its four buffers, and by computing what a batch norm does on a test input.
    """
    if isinstance(module, _BatchNorm) or module._buffers.keys() != {"weight", "bias", "running_mean", "running_var"}:
        return False
    norm: Any = module
    # The test input has the shape [2, channels, 2, 2], and so 8 values for each channel.
    x = torch.linspace(-3, 3, 8 * len(norm.weight)).to(norm.weight).reshape(2, -1, 2, 2)
    expected = F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=_eps(module))
    try:
        with evaluating(module):
            # The module's children are its tail, if it has one, so the expected result goes through them too.
            return same_output(nn.Sequential(*module.children())(expected), module.forward(x))
    except Exception:  # the forward is the user's code
        return False


def _eps(norm: nn.Module) -> float:
    """Return the norm's epsilon, or torch's default for a frozen norm that has no such attribute."""
    return float(getattr(norm, "eps", 1e-5))


def is_foldable(module: nn.Module) -> bool:
    """Return whether `module` is a plain batch norm, a frozen one, or timm's with its dropout and activation."""
    if isinstance(module, FoldedBatchNorm) or is_frozen_norm(module):
        return True
    is_plain = type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    from_timm = type(module).__name__ == "BatchNormAct2d" and type(module).__module__.startswith("timm.")
    return (is_plain or from_timm) and bool(module.track_running_stats)


def has_tail(norm: nn.Module) -> bool:
    """Return whether the norm ends in further steps, such as timm's dropout and activation."""
    return any(not isinstance(child, nn.Identity) for child in norm.children())


def norm_scale(norm: _BatchNorm) -> Tensor:
    """Return gamma / sigma, from the running statistics."""
    assert norm.running_var is not None
    inverse = (norm.running_var + _eps(norm)).rsqrt()
    return inverse if norm.weight is None else norm.weight * inverse


def norm_shift(norm: _BatchNorm, scale: Tensor, bias: Tensor | None) -> Tensor:
    """Return beta + gamma (b - mu) / sigma, where b is the `bias` of the layer before and `scale` is `norm_scale`."""
    assert norm.running_mean is not None
    shift = scale * (-norm.running_mean if bias is None else bias - norm.running_mean)
    return shift if norm.bias is None else shift + norm.bias


class FoldedBatchNorm(_BatchNorm):
    """Passes its input on, since the layer before it applies the norm. Only a tail, as timm's norms have, still runs.

    The module stays in the model so that the parameters keep their names and their order.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    frozen_flag: Tensor
    frozen: bool  # whether the running statistics stay fixed in training; `frozen_flag` is its copy for checkpoints
    exact: bool  # whether, in training, the layer before corrects its folded output to the batch's statistics
    alone = False
    """Whether the norm normalises by itself after all, because it works on another axis than its layer's outputs."""

    @classmethod
    def take_over(cls, norm: Any, *, exact: bool) -> "FoldedBatchNorm":
        """Turn `norm` into this class in place. A frozen norm first gets the attributes of a batch norm."""
        came_frozen = not isinstance(norm, _BatchNorm)
        if came_frozen:
            # These bypass `setattr`, in case the user's class has a read-only property of the same name.
            vars(norm).update(
                num_features=len(norm.running_var),
                eps=_eps(norm),
                momentum=0.0,
                affine=True,
                track_running_stats=False,
                num_batches_tracked=None,
            )
        norm.register_buffer("frozen_flag", torch.tensor(came_frozen, device=norm.running_var.device))
        norm.__class__ = cls
        assert isinstance(norm, cls)
        norm.exact = exact
        norm.frozen = came_frozen
        return norm

    def freeze(self, frozen: bool = True) -> None:
        """Stop updating the running statistics and train with them, or with `frozen=False` undo that."""
        self.frozen = frozen or not self.track_running_stats  # one that came frozen stays so
        self.frozen_flag.fill_(self.frozen)

    def _check_input_dim(self, input: Tensor) -> None:
        """Accept any number of axes, since this class replaces 1d, 2d and 3d batch norms alike."""

    def normalise(self, x: Tensor) -> Tensor:
        """Normalise `x` by its own statistics and update the running ones. Call it only in training, if not frozen."""
        return super().forward(x)

    def observe(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Update the running statistics, and return the batch's mean and variance with their gradients."""
        count = x.numel() // x.shape[1]  # the number of values in each channel
        if count < 2:
            raise ValueError("batch norm needs more than one value per channel in training")
        variance, mean = torch.var_mean(x.float(), [0, *range(2, x.dim())], correction=0)
        self.num_batches_tracked.add_(1)
        # As in torch, a momentum of None means a plain mean over all batches, and the running variance is unbiased.
        momentum = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.detach().to(self.running_mean), momentum)
        self.running_var.lerp_((variance.detach() * count / (count - 1)).to(self.running_var), momentum)
        return mean, variance

    def forward(self, input: Tensor) -> Tensor:
        if self.alone and self.training and not self.frozen:
            input = self.normalise(input)
        elif self.alone:
            input = F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        for child in self.children():  # the tail
            input = child(input)
        return input

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.frozen = bool(self.frozen_flag)


def open_tails(model: nn.Module, graph: fx.Graph) -> None:
    """In `graph`, replace each folded norm that has a tail by calls of the tail's dropout and activation.

    Each new node gets a "key" of its own, which is the name by which the model's recipe refers to a node.
    """
    for node in graph.find_nodes(op="call_module"):
        norm = model.get_submodule(node.target)
        if isinstance(norm, FoldedBatchNorm) and has_tail(norm):
            (last,) = node.all_input_nodes
            for name, _ in norm.named_children():
                with graph.inserting_before(node):
                    last = graph.call_module(f"{node.target}.{name}", (last,))
                last.meta = {**node.meta, "key": f"{node.meta['key']}.{name}"}
            node.replace_all_uses_with(last)
            graph.erase_node(node)
