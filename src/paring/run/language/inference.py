"""Scoring a shipped language model on a text, and letting it continue a prompt."""

from pathlib import Path
from typing import Any

import torch

from paring.calibration.blockwise.window_scores import FinalStates, first_states, scores_in, through, window_sums
from paring.data.tables.tokens import load_tokenizer
from paring.errors import ParingError
from paring.graph.blocks import Stack
from paring.models.hugging_face import positions_in
from paring.models.language_models import as_language_model, folder_settings, load_language_model, window_length
from paring.run.language.in_llama_cpp import sums_in
from paring.run.storage.folder import RunFolder
from paring.system.files import read_mapping
from paring.targets.llamacpp.gguf_file import read_model
from paring.targets.llamacpp.programs import LlamaCpp
from paring.tasks.causal_lm.generation import GREEDY
from paring.tasks.causal_lm.text_windows import read_texts, windows_of


def shipped_model(path: Path, *, trusted: bool = False) -> Any:
    """Load a model's folder or its GGUF file, with the weights unpacked. Only a `trusted` one may run code."""
    if path.is_dir():
        return load_language_model({**folder_settings(path), "trust_remote_code": trusted}, quantized=True).eval()
    return as_language_model(read_model(path), marked=False)


class ShippedModel:
    def __init__(self, path: Path) -> None:
        self.path, self.programs = path, None if path.is_dir() else LlamaCpp.found(torch.get_num_threads())
        if not (path.is_dir() or (path.parent / "tokenizer.json").is_file()):
            raise ParingError(f"Paring needs the run's tokenizer files beside {path}; llama.cpp itself needs none")
        try:
            self.tokenizer = load_tokenizer(str((path if path.is_dir() else path.parent).absolute()), pads=False)
            self.model = shipped_model(path)
        except ParingError as error:
            if "trust_remote_code" not in str(error.__cause__):
                raise
            advice = "if you trust it, load the folder in transformers with trust_remote_code=True"
            raise ParingError(f"{path} brings code of its own, which eval and predict never run; {advice}") from error
        self.most_tokens = positions_in(self.model.config)

    @torch.no_grad()
    def score(self, text: Path, length: int | None, most: int | None, scratch: Path) -> dict[str, float]:
        """Score a text as the run scored its own: by default in windows of the same length."""
        summary = RunFolder(self.path.parent).summary
        run: dict[str, Any] = (
            read_mapping(summary) if summary.is_file() else {"config": {"data": {"start_token": True}}}
        )
        length = window_length(self.most_tokens, length or run.get("preprocessing", {}).get("sequence_length"))
        start_token = run.get("config", {}).get("data", {}).get("start_token", self.path.is_file())
        windows = windows_of(
            read_texts(text, self.tokenizer), text, self.tokenizer, length, most, start_token=start_token
        )
        stack = Stack(self.model, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        final = FinalStates(stack, through(stack, first_states(stack, windows, scratch), range(len(stack)), scratch))
        if self.programs is None:
            (sums,) = window_sums(windows, final, first=0 if self.path.is_dir() else length // 2)
        else:
            sums = sums_in(self.programs, [self.path], windows, final, scratch)[0][:, [0, 1, 3]]
        return {**scores_in(sums), "samples": len(windows)}

    def _tokens_of(self, prompt: str) -> Any:
        """For a chat model, the prompt is a user's message."""
        encoded = self.tokenizer(prompt, return_tensors="pt", return_special_tokens_mask=True, verbose=False)
        if not len(own := (encoded["special_tokens_mask"][0] == 0).nonzero()):
            raise ParingError("the prompt is empty")
        if not self.tokenizer.chat_template:
            return encoded["input_ids"][:, : int(own[-1]) + 1]  # without a mark of the end
        options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
        return self.tokenizer.apply_chat_template([{"role": "user", "content": prompt}], **options)["input_ids"]

    @torch.no_grad()
    def continued(self, prompt: str, tokens: int) -> dict[str, Any]:
        """With the likeliest token at each step. The `probability` is that of them all."""
        length = (given := self._tokens_of(prompt)).shape[1]
        if (room := (self.most_tokens or length + tokens) - length) < 1:
            raise ParingError(f"the prompt has {length:,} tokens, which leaves the model no position to go on in")
        model: Any = self.model
        options = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
        output = model.generate(
            given, attention_mask=torch.ones_like(given), max_new_tokens=min(tokens, room), **options
        )
        chances = torch.cat(output.logits).float().log_softmax(1).gather(1, output.sequences[0, length:, None])
        start, whole = (self.tokenizer.decode(ids[0], skip_special_tokens=True) for ids in (given, output.sequences))
        return {"input": prompt, "label": whole[len(start) :], "probability": float(chances.double().sum().exp())}
