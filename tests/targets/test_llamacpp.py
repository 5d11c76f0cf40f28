"""GGUF files, checked against llama.cpp's own programs."""

import copy
import json
import math
import os
import shutil
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from language import bpe_tokenizer, prose, random_language_model, save_language_model
from running import fullest_group, read_json, send, train

import paring
from paring.calibration.blockwise.outcomes import BlockOutcomes
from paring.calibration.blockwise.window_scores import FinalStates
from paring.cli.main import main
from paring.errors import ParingError
from paring.graph.blocks import Stack
from paring.graph.spool import Spool
from paring.models.language_models import as_language_model
from paring.targets.llamacpp.architectures import describe_model
from paring.targets.llamacpp.gguf_file import read_model
from paring.targets.llamacpp.programs import LlamaCpp
from paring.targets.llamacpp.vocabulary import AWKWARD

HERE = shutil.which("llama-perplexity") or os.environ.get("CI")
needs_llama_cpp = pytest.mark.skipif(not HERE, reason="llama.cpp is not on the PATH")
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 16, "rope_theta": 100.0}
LONG = {"rope_type": "longrope", "long_factor": [1 + n / 4 for n in range(16)], "short_factor": [1.0] * 16}
FAMILIES = [
    ("llama", "smollm", {"tie_word_embeddings": True}),
    ("llama", "llama-bpe", {"rope_parameters": LLAMA3 | ORIGINAL, "attention_bias": True}),
    ("mistral", "llama-2", {}),
    ("mixtral", "tekken", {}),
    ("qwen2", "qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}}),
    ("qwen2_moe", "qwen2", {}),
    ("qwen3", "qwen2", {"head_dim": 64}),
    ("qwen3_moe", "qwen2", {}),
    ("gemma2", "gemma", {"sliding_window": 8}),
    ("gemma3_text", "gemma", {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}),
    ("gemma3_text", "gemma", {"tie_word_embeddings": False}),
    ("phi3", "llama-2", {"rope_parameters": LONG | ORIGINAL, "original_max_position_embeddings": 16}),
    ("phi3", "gpt-4o", {}),
    ("gpt2", "gpt-2", {"n_ctx": 64}),
]
QUICK = ["target=llamacpp", "calibration.samples=6", "logger=none", "data.max_length=32"]


def compressed(folder, model, *words, kind="gpt-2"):
    texts = {"val": [prose(100, 1)], "test": [prose(200, 2)], "tokenizer": bpe_tokenizer(kind)}
    return paring.compress(model, [prose(600, 0)], [*QUICK, *words], out=folder, **texts)


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.fixture(autouse=True)
def untimed(monkeypatch, request):
    if "timed" not in request.node.name:
        monkeypatch.setattr(LlamaCpp, "has", lambda self, program: program != "llama-bench")


@pytest.fixture
def without_llama_cpp(monkeypatch):
    monkeypatch.setenv("PATH", "")


@needs_llama_cpp
@pytest.mark.long
@pytest.mark.parametrize(("family", "kind", "changes"), FAMILIES, ids=[f"{f}-{k}" for f, k, _ in FAMILIES])
def test_llama_cpp_gives_each_familys_logits_and_tokens(tmp_path, family, kind, changes):
    model, tokenizer = random_language_model(family, **changes), bpe_tokenizer(kind)
    result = compressed(tmp_path, model, "quant=ptq", kind=kind)
    programs, windows = LlamaCpp.found(1), torch.randint(4, 400, (3, 32))
    windows[:, 0] = 1
    stack = Stack(as_language_model(random_language_model(family, **changes)), torch.device("cpu"))

    def divergence(reference):
        logits = reference(windows).logits.detach()[:, 16:-1]
        dense = FinalStates(stack, windows, Spool((), tmp_path), first=16)
        dense.logits = lambda window: [logits[window, None]]
        sums = programs.sums([result.path], dense)[0].sum(0)
        return sums[2] / sums[3]

    assert divergence(model) < 0.01 and divergence(random_language_model(family, **changes).apply(shaken)) > 0.05
    assert result.summary["file"]["measured_in"] == "llama.cpp"
    assert math.isclose(*(result.summary[stage]["score"] for stage in ("compressed", "exported")), rel_tol=0.03)
    assert result.summary["coverage"]["quantized"] > 0.9
    for text in (*AWKWARD, "a<|start|>user\n  b<|end|>\n"):
        assert programs.tokens(result.path, text) == tokenizer(text, add_special_tokens=False)["input_ids"]


@torch.no_grad()
def shaken(module):
    for parameter in module.parameters(recurse=False):
        parameter += 0.05 * torch.randn_like(parameter)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    home = tmp_path_factory.mktemp("gguf")
    random_language_model(tie_word_embeddings=True, num_hidden_layers=3).save_pretrained(home / "llama")
    bpe_tokenizer("smollm").save_pretrained(home / "llama")
    chats = [
        [{"role": "user", "content": prose(9, n)}, {"role": "assistant", "content": prose(12, -n)}]
        for n in range(1, 40)
    ]
    (home / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    data = ["data=text", f"data.train={home / 'chats.jsonl'}", "data.sequence_length=32", "data.val_windows=2"]
    return ["model=hf", f"model.name={home / 'llama'}", *data, *QUICK[:3]]


def test_without_llama_cpp_the_file_is_written_and_its_weights_are_scored(tmp_path, job, without_llama_cpp, capsys):
    summary = train(tmp_path, *job, "quant=ptq", "quant.format=Q4_K")
    shown = capsys.readouterr().out
    assert "not timed" in shown and f"llama-cli -m {tmp_path}/model.gguf" in shown and "ollama create" in shown
    assert (
        "latency_ms" not in summary["exported"]
        and summary["exported"]["bytes"] == (tmp_path / "model.gguf").stat().st_size
    )
    types, fields = types_in(tmp_path / "model.gguf"), gguf.GGUFReader(tmp_path / "model.gguf").fields
    wanted = {"token_embd": "Q8_0", "blk.0.ffn_down": "Q4_K", "blk.0.ffn_up": "IQ4_NL", "output_norm": "F32"}
    assert {name: types[f"{name}.weight"] for name in wanted} == wanted and "output.weight" not in types
    assert {note["method"] for note in summary["remarks"]} == {"quant"}
    assert (
        "<|start|>" in fields["tokenizer.chat_template"].contents()
        and fields["tokenizer.ggml.eos_token_id"].contents() == 2
    )
    assert str(tmp_path.parent).encode() not in (tmp_path / "model.gguf").read_bytes()
    assert len(summary["answers"]) == 3 and "Shipped weights" in (tmp_path / "report.html").read_text()
    assert main(["predict", str(tmp_path), "a dull", "--tokens", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["label"]


@needs_llama_cpp
@pytest.mark.long
def test_the_file_is_timed_only_by_a_build_for_this_processor_and_eval_repeats_its_score(tmp_path, job, capsys):
    (text := tmp_path / "test.txt").write_text(prose(200, 1))
    summary = train(run := tmp_path / "run", *job, "quant=ptq", "quant.format=iq4_nl", f"data.test={text}")
    lacks = "lacks the processor's" in capsys.readouterr().out
    for stage in ("dense", "exported"):
        assert ({"tokens_per_second", "prompt_tokens_per_second", "latency_ms"} <= summary[stage].keys()) != lacks
    assert main(["eval", str(run), f"data.test={text}", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (
        found["score"] == pytest.approx(summary["exported"]["score"], rel=1e-4) and found["measured_in"] == "llama.cpp"
    )
    done = subprocess.run([sys.executable, run / "predict.py", "a dull"], capture_output=True, check=True)
    assert done.stdout.startswith(b"a dull: ")
    ((prompt, generated),) = LlamaCpp.found(1).time([run / "model.gguf"], 1, 8)
    assert len(prompt.rounds) == len(generated.rounds) == 3 and generated.ms > 0


@pytest.mark.long
def test_a_budget_a_pattern_and_fewer_blocks_compose_and_resume(tmp_path, job, without_llama_cpp, monkeypatch):
    words = [*job, "shrink=blocks", "shrink.count=1", "prune=obs", "quant=ptq", "quant.size_budget=125000"]
    summary, write = train(tmp_path / "whole", *words), BlockOutcomes.write
    assert (
        119000 < summary["exported"]["bytes"] <= 125000
        and len(set(types_in(tmp_path / "whole/model.gguf").values())) > 3
    )
    blocks = read_model(tmp_path / "whole/model.gguf").model.layers
    assert len(blocks) == 2 and {fullest_group(w.detach()) for w in blocks.parameters() if w.dim() == 2} == {2}

    def stopping(self, part, outcome):
        write(self, part, outcome)
        if part == 0:
            send(signal.SIGTERM)

    monkeypatch.setattr(BlockOutcomes, "write", stopping)
    assert main(["train", *words, f"hydra.run.dir={tmp_path / 'parts'}"]) == 143
    assert main(["train", f"resume={tmp_path / 'parts'}"]) == 0
    assert len({(tmp_path / run / "model.gguf").read_bytes() for run in ("whole", "parts")}) == 1


def test_with_no_data_the_model_writes_its_own(tmp_path, job, without_llama_cpp):
    words = [word for word in job if not word.startswith(("data=", "data.train"))]
    summary = train(tmp_path, *words, "quant=ptq", "quant.format=q4_0")
    assert summary["test_images"] == 8 and "wrote itself" in summary["warnings"][0]
    assert 0 < summary["exported"]["divergence"] < 0.3


@pytest.mark.long
def test_a_search_closes_in_on_the_smallest_file_within_a_divergence(tmp_path, job, without_llama_cpp):
    model, limit = random_language_model(), 0.02
    words = [*QUICK, "search.goal=size", "search.trials=4", "task.metric=divergence"]
    texts = {"val": [prose(200, 1)], "test": [prose(200, 2)], "tokenizer": bpe_tokenizer()}
    result = paring.compress(model, [prose(600, 0)], words, max_drop=limit, minutes=5, out=tmp_path, **texts)
    search = read_json(tmp_path / "search.json")
    found = [trial["validation"] for trial in search["trials"] if trial["status"] == "finished"]
    best = min((figures for figures in found if figures["judged_drop"] <= limit), key=lambda figures: figures["bytes"])
    assert len(found) > 2 and result.path.stat().st_size == best["bytes"] < 0.9 * found[0]["bytes"]
    assert search["test_scorings"] == 1 and 0 < result.summary["exported"]["score"] < 2 * limit


@pytest.mark.parametrize(
    ("family", "changes", "words", "cause"),
    [
        ("olmo", {}, "", "architecture olmo"),
        ("qwen3_moe", {"norm_topk_prob": False}, "", "norm_topk_prob=False"),
        ("gemma2", {"use_bidirectional_attention": True}, "", "use_bidirectional_attention=True"),
        ("mistral", {"sliding_window": 8}, "", "to at most 8"),
        ("llama", {}, "quant=qat", "written in one shot"),
        ("llama", {}, "quant=ptq quant.group_size=16", "its own groups"),
        ("llama", {}, "quant=ptq quant.format=q4_k_m", "iq4_nl"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused_before_any_work(tmp_path, family, changes, words, cause):
    with pytest.raises(paring.ParingError, match=cause):
        compressed(tmp_path, random_language_model(family, **changes), *words.split())
    assert not (tmp_path / "checkpoints").exists()


def test_a_tokenizer_that_llama_cpp_lacks_is_refused(tmp_path, job, capsys):
    source, text = save_language_model(tmp_path / "wordpiece", steps=1), tmp_path / "a.txt"
    text.write_text(prose(900, 0))
    assert main(["train", *job, f"model.name={source}", f"data.train={text}", f"hydra.run.dir={tmp_path / 'run'}"]) == 1
    assert "cannot write this WordPiece tokenizer" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize(("outlier", "kind"), [(0.0, "Q6_K"), (300.0, "Q5_0")])
def test_a_head_with_a_huge_input_gets_no_k_type(tmp_path, outlier, kind):
    model = random_language_model("gpt2", hidden_size=256, num_hidden_layers=1)
    model.transformer.ln_f.bias.data[5], model.lm_head.weight.data[:, 5] = outlier, 0
    result = compressed(tmp_path, model, "quant=ptq", "quant.format=q4_k")
    assert types_in(result.path)["token_embd.weight"] == kind
    assert [note["method"] for note in result.summary["remarks"]] == (["quant"] if outlier else [])


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "at even steps"),
        ("gemma2", {"query_pre_attn_scalar": 7}, "scales the attention"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4, **ORIGINAL}}, "beta_fast=4"),
    ],
)
def test_an_attention_that_llama_cpp_would_compute_otherwise_is_refused(family, changes, cause):
    with pytest.raises(ParingError, match=cause):
        model = random_language_model(family, **changes)
        describe_model(gguf.GGUFWriter(None, "any"), model.config)


@needs_llama_cpp
@pytest.mark.long
def test_a_gemma_that_loses_a_block_keeps_its_pattern_of_windows(tmp_path):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    model = random_language_model("gemma3_text", num_hidden_layers=6, layer_types=kinds, sliding_window=8)
    for norm in (model.model.layers[1].post_attention_layernorm, model.model.layers[1].post_feedforward_layernorm):
        norm.weight.data.fill_(-0.9999)
    whole, cut = (
        compressed(tmp_path / str(len(more)), model, "quant=ptq", *more, kind="gemma")
        for more in ([], ["shrink=blocks", "shrink.count=1"])
    )
    assert cut.summary["exported"]["divergence"] < whole.summary["exported"]["divergence"] + 0.001
    assert cut.path.stat().st_size < whole.path.stat().st_size
    assert "empty block" in str(cut.summary["remarks"])


CONVERT = """
import sys, gguf
from pathlib import Path
from conversion import ModelBase, get_model_class

for folder in map(Path, sys.argv[1:]):
    kind = get_model_class(ModelBase.load_hparams(folder, False)["architectures"][0])
    kind.set_vocab = lambda self: None  # it knows only the tokenizers of published models
    kind(folder, gguf.LlamaFileType.MOSTLY_F16, folder / "theirs.gguf").write()
"""
SOURCE = os.environ.get("LLAMA_CPP_SOURCE")


@pytest.mark.long
@pytest.mark.skipif(not SOURCE and not os.environ.get("CI"), reason="LLAMA_CPP_SOURCE does not name llama.cpp's source")
def test_each_familys_settings_and_tensors_are_those_of_llama_cpps_converter(tmp_path, without_llama_cpp):
    folders = [tmp_path / f"{family}{number}" for number, (family, _, _) in enumerate(FAMILIES)]
    for folder, (family, kind, changes) in zip(folders, FAMILIES, strict=True):
        if "gemma" in family:  # the converter ignores any other scale, which Paring moves into the queries
            changes = changes | {"query_pre_attn_scalar": 32}
        random_language_model(family, **changes).save_pretrained(folder)
        bpe_tokenizer(kind).save_pretrained(folder)
        compressed(folder / "run", random_language_model(family, **changes), "quant=none", kind=kind)
    paths = {"PYTHONPATH": os.pathsep.join([SOURCE, f"{SOURCE}/gguf-py"])}
    subprocess.run([sys.executable, "-c", CONVERT, *folders], env=os.environ | paths, check=True)
    different = {}
    for folder in folders:
        ours, theirs = (gguf.GGUFReader(folder / name) for name in ("run/model.gguf", "theirs.gguf"))
        family = theirs.fields["general.architecture"].contents()
        for key in (key for key in theirs.fields if key.startswith(f"{family}.")):
            own = ours.fields[key].contents() if key in ours.fields else None
            if own != pytest.approx(theirs.fields[key].contents()):
                different[folder.name, key] = own, theirs.fields[key].contents()
        tensors = {tensor.name: tensor.data for tensor in ours.tensors}
        for tensor in theirs.tensors:
            wanted = tensor.data.flatten()  # of an embedding, the converter may drop the rows that no token has
            if not np.allclose(tensors[tensor.name].flatten()[: len(wanted)], wanted, 1e-3, 1e-3):
                different[folder.name, tensor.name] = "values"
    # A Gemma whose blocks all slide is written as one that never does, with a context that ends at its window.
    assert different.pop(("gemma3_text10", "gemma3.rope.freq_base")) == (10_000, 1_000_000)
    assert different.pop(("gemma3_text10", "gemma3.attention.sliding_window"))[0] is None
    assert different.pop(("qwen3_moe7", "qwen3moe.expert_shared_feed_forward_length"))[0] is None  # it has none
    assert not different, str(different)


@needs_llama_cpp
@pytest.mark.long
def test_an_added_word_that_llama_cpp_would_find_inside_others_is_refused(tmp_path):
    from transformers import AddedToken

    (tokenizer := copy.deepcopy(bpe_tokenizer())).add_tokens([AddedToken("tax", single_word=True)])
    model = random_language_model(vocab_size=len(tokenizer))
    with pytest.raises(ParingError, match="added tokens tax"):
        paring.compress(model, [prose(900, 0) + " syntax " + prose(90, 1)], QUICK, tokenizer=tokenizer, out=tmp_path)
    result = paring.compress(model, [prose(900, 0)], QUICK, tokenizer=tokenizer, out=tmp_path / "without")
    assert "added tokens tax" in str(result.summary["warnings"])


@needs_llama_cpp
@pytest.mark.long
def test_a_chat_model_is_asked_through_its_template_by_the_command_and_the_scripts(tmp_path, capsys):
    model, tokenizer = random_language_model(), bpe_tokenizer()
    asked = tokenizer.apply_chat_template([{"role": "user", "content": "a dull"}], add_generation_prompt=True)
    given = torch.tensor([asked["input_ids"]])
    for target in ("llamacpp", "cpu"):
        result = compressed(tmp_path / target, model, f"target={target}", "quant=ptq", "quant.weight_bits=8")
        wanted = tokenizer.decode(result.model.generate(given, max_new_tokens=2, do_sample=False)[0, given.shape[1] :])
        capsys.readouterr()
        assert main(["predict", str(result.folder), "a dull", "--tokens", "2", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["label"] == wanted
        script = subprocess.check_output([sys.executable, result.folder / "predict.py", "a dull", "--json"])
        assert json.loads(script)["label"].startswith(wanted)
