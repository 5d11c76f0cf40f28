"""One peer's 4-bit model. language.py runs this in an environment that has llmcompressor and auto-round, not Paring."""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def with_llm_compressor(method: str, model, tokenizer, windows: torch.Tensor):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier

    torch.Tensor.pin_memory = lambda tensor: tensor  # its AWQ pins its inputs, which fails without a GPU
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}
    scheme = {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}
    recipe = [GPTQModifier(**scheme)] if method == "gptq" else [AWQModifier(), QuantizationModifier(**scheme)]
    data = Dataset.from_dict({"input_ids": windows.tolist(), "attention_mask": torch.ones_like(windows).tolist()})
    count, length = windows.shape
    return oneshot(
        model, processor=tokenizer, dataset=data, recipe=recipe, num_calibration_samples=count, max_seq_length=length
    )


def with_auto_round(steps: int, batch: int, model, tokenizer, windows: torch.Tensor):
    from auto_round import AutoRound

    count, length = windows.shape
    data = {"dataset": list(windows.split(1)), "nsamples": count, "seqlen": length, "batch_size": batch}
    form = {"bits": 4, "group_size": 64, "sym": False}
    return AutoRound(
        model, tokenizer, iters=steps, device_map="cpu", enable_torch_compile=False, **form, **data
    ).quantize()[0]


@torch.no_grad()
def scores(dense, model, windows: torch.Tensor) -> dict[str, float]:
    """In float32, as Paring scores its own."""
    models, rows = [torch.nn.Module.float(side).eval() for side in (dense, model)], []
    for window in windows:
        p, q = (side(window[None]).logits[0, :-1].log_softmax(1) for side in models)
        losses = [torch.nn.functional.nll_loss(side, window[1:]) for side in (p, q)]
        rows.append(torch.stack([*losses, (p.exp() * (p - q)).sum(1).mean()]))
    means = torch.stack(rows).mean(0)
    return {"dense": float(means[0].exp()), "score": float(means[1].exp()), "divergence": float(means[2])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("windows", help="a safetensors file with the tokens of `calibration` and `test`")
    parser.add_argument("result", type=Path)
    parser.add_argument("method", choices=("gptq", "awq", "auto-round"))
    parser.add_argument("--steps", type=int, default=200, help="of auto-round, for each block")
    parser.add_argument("--batch", type=int, default=8)
    args = parser.parse_args()
    windows = load_file(args.windows)
    load = partial(AutoModelForCausalLM.from_pretrained, args.model, dtype=torch.float32)  # few CPUs have bfloat16
    given = load(), AutoTokenizer.from_pretrained(args.model)
    if args.method == "auto-round":
        model = with_auto_round(args.steps, args.batch, *given, windows["calibration"])
    else:
        model = with_llm_compressor(args.method, *given, windows["calibration"])
    args.result.write_text(json.dumps(scores(load(), model, windows["test"])))


if __name__ == "__main__":
    main()
