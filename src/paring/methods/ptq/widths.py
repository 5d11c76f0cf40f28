"""Each layer's format for a size budget."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from paring.algorithms import budgets
from paring.calibration.blockwise.block_fit import Work
from paring.calibration.blockwise.sensitivities import sensitivities_of
from paring.callbacks.context import Context
from paring.errors import ParingError
from paring.formats.coded import Format
from paring.graph.weights import turned
from paring.targets.weights.backend import WeightsBackend

_TOKENS = 4096  # on which the layers' sensitivity is measured


def formats_within(
    budget: float,
    backend: WeightsBackend,
    options: Mapping[str, Sequence[Format]],
    work: Work,
    windows: Tensor,
    damping: float,
    context: Context,
) -> dict[str, Format]:
    """Choose among each layer's `options`, for the least divergence in a file of at most `budget`."""
    stack, widest = backend.stack, {name: forms[-1] for name, forms in options.items()}
    layers = {name: stack.model.get_submodule(name) for name in options}
    weights = {name: turned(layer, layer.weight) for name, layer in layers.items()}
    if (plan := context.findings.get("plan_bits")) is None:
        sets, gone = list(backend.together(options)), tuple(f"{stack.path}.{index}." for index in work.removed)
        sizes = [
            [sum(options[n][at].bytes_for(*weights[n].shape) for n in names) for at in range(len(options[names[0]]))]
            for names in sets
        ]
        most = budget * (backend.bytes_besides({}, ()) if budget <= 1 else 1)
        if (least := (rest := backend.bytes_besides(widest, gone)) + sum(map(min, sizes))) > most:
            raise ParingError(f"quant.size_budget allows {most:,.0f} bytes, but the narrowest widths take {least:,.0f}")
        harms = sensitivities_of(
            stack, windows[: -(-_TOKENS // windows.shape[1])], damping, context.scratch, context.progress
        )

        def harm(name: str, at: int) -> float:
            uses = stack.ends if stack.is_tied and name in stack.ends else [name]
            return sum(harms[use].of(weights[name], options[name][at]) for use in uses if use in harms)

        losses = [
            [(size, sum(harm(n, at) for n in names)) for at, size in enumerate(own)]
            for names, own in zip(sets, sizes, strict=True)
        ]
        chosen = budgets.least_loss_within(losses, most - rest)
        forms = {name: options[name][at] for names, at in zip(sets, chosen, strict=True) for name in names}
        bits = {name: form.bits for name, form in forms.items()}
        plan = {"unit": "weight bits", "layers": bits, "formats": {name: form.title for name, form in forms.items()}}
        context.report(
            "plan_bits", plan | {"overall": budgets.overall(bits, {n: w.numel() for n, w in weights.items()})}
        )
    titles = plan.get("formats") or {name: f"int{bits}" for name, bits in plan["layers"].items()}
    return {
        name: next((form for form in forms if form.title == titles[name]), forms[-1]) for name, forms in options.items()
    }
