"""Scoring a shipped language model on a text, and letting it continue a prompt."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from paring.calibration.blockwise.window_scores import FinalStates, first_states, scores_in, through, window_sums
from paring.data.tables.tokens import load_tokenizer
from paring.errors import ParingError
from paring.files import read_mapping
from paring.graph.blocks import Stack
from paring.models.hugging_face import most_tokens
from paring.models.language_models import folder_settings, load_language_model, window_length
from paring.run.storage.folder import RunFolder
from paring.tasks.causal_lm.text_windows import read_texts, windows_of


class ShippedModel:
    """A folder never supplies code to run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings = folder_settings(folder)
        try:
            self.tokenizer = load_tokenizer(str(folder.absolute()), pads=False)
            self.model: nn.Module = load_language_model(self.settings, quantized=True)
        except ParingError as error:
            if "trust_remote_code" not in str(error.__cause__):
                raise
            advice = "if you trust it, load the folder in transformers with trust_remote_code=True"
            raise ParingError(f"{folder} brings code of its own, which eval and predict never run; {advice}") from error

    @torch.no_grad()
    def score(self, text: Path, length: int | None, most: int | None, scratch: Path) -> dict[str, float]:
        """By default, in windows like the run's own."""
        summary = RunFolder(self.folder.parent).summary
        run: dict[str, Any] = (
            read_mapping(summary) if summary.is_file() else {"config": {"data": {"start_token": True}}}
        )
        length = window_length(self.settings, length or run.get("preprocessing", {}).get("sequence_length"))
        start_token = run.get("config", {}).get("data", {}).get("start_token", False)
        windows = windows_of(
            read_texts(text, self.tokenizer), text, self.tokenizer, length, most, start_token=start_token
        )
        stack = Stack(self.model, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        final = FinalStates(stack, through(stack, first_states(stack, windows, scratch), range(len(stack)), scratch))
        return {**scores_in(*window_sums(windows, final)), "samples": len(windows)}

    @torch.no_grad()
    def continued(self, prompt: str, tokens: int) -> dict[str, Any]:
        """With the likeliest token at each step. The `probability` is that of them all."""
        encoded = self.tokenizer(prompt, return_tensors="pt", return_special_tokens_mask=True, verbose=False)
        if not len(own := (encoded["special_tokens_mask"][0] == 0).nonzero()):
            raise ParingError("the prompt is empty")
        given = encoded["input_ids"][:, : (length := int(own[-1]) + 1)]  # without a mark of the end
        if (room := (most_tokens(self.settings) or length + tokens) - length) < 1:
            raise ParingError(f"the prompt has {length:,} tokens, which leaves the model no position to go on in")
        model: Any = self.model
        options = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
        options |= {"use_cache": True, "return_dict_in_generate": True, "output_logits": True}
        output = model.generate(
            given, attention_mask=torch.ones_like(given), max_new_tokens=min(tokens, room), **options
        )
        chances = torch.cat(output.logits).float().log_softmax(1).gather(1, output.sequences[0, length:, None])
        start, whole = (self.tokenizer.decode(ids[0], skip_special_tokens=True) for ids in (given, output.sequences))
        return {"input": prompt, "label": whole[len(start) :], "probability": float(chances.double().sum().exp())}
