"""Language models, checked against plain transformers on the folder that ships."""

import gc
import json
import math
import shutil
import signal
import weakref
from itertools import pairwise
from types import MethodType

import pytest
import torch
from language import prose, random_language_model, save_language_model
from running import (
    assert_same_run,
    config_of,
    fullest_group,
    read_json,
    send,
    signal_at,
    train,
    wandb_runs,
    wandb_table,
)
from safetensors.torch import load_file

from paring.calibration.blockwise.outcomes import OUTSIDE, BlockOutcomes
from paring.cli.main import main
from paring.config.schema import ModelConfig
from paring.errors import ParingError
from paring.graph.blocks import Stack
from paring.inference.file import ShippedFile
from paring.models.language_models import as_language_model, load_language_model
from paring.plugins.registry import TARGETS
from paring.targets.artifact import only_graph
from paring.tasks.choice import handler_of

NARROW = ["quant=ptq", "quant.weight_bits=3", "quant.group_size=16", "quant.symmetric=false"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    (folder / "train.txt").write_text(prose(2000, 0))
    (folder / "test.txt").write_text(prose(200, 1))
    save_language_model(folder / "llama", num_key_value_heads=2)
    return folder


@pytest.fixture
def job(home):
    texts = [f"data.train={home / 'train.txt'}", f"data.test={home / 'test.txt'}"]
    return ["model=hf", f"model.name={home / 'llama'}", "data=text", *texts, "calibration.samples=12", "logger=none"]


def loaded(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    model(torch.ones(1, 1, dtype=torch.long))
    return torch.nn.Module.float(model)


@torch.no_grad()
def plain_scores(folder, dense, text):
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder)(text.read_text(), return_tensors="pt")["input_ids"][0]
    start, tokens = tokens[:1], tokens[1:]  # which every window begins with
    windows = torch.stack([torch.cat([start, part]) for part in tokens.split(31) if len(part) == 31])
    ours, theirs = (loaded(source)(windows, labels=windows) for source in (folder, dense))
    p, q = (side.logits[:, :-1].log_softmax(-1) for side in (theirs, ours))
    return math.exp(theirs.loss), math.exp(ours.loss), float((p.exp() * (p - q)).sum(-1).mean())


def assert_scored_as_shipped(summary, run, dense, home):
    found = summary["dense"]["score"], summary["exported"]["score"], summary["exported"]["divergence"]
    assert found == pytest.approx(plain_scores(run / "model", dense, home / "test.txt"), rel=1e-3, abs=1e-6)


def block_weights(folder):
    named = loaded(folder).named_parameters()
    weights = {n: w for n, w in named if n.endswith(".weight") and w.dim() == 2 and (".layers." in n or ".h." in n)}
    return {name: (weight.T if ".c_" in name else weight).detach() for name, weight in weights.items()}


def most_levels(weight, size):
    return max(len(group.unique()) for group in weight.reshape(-1, size))


def test_a_quantized_model_ships_packed_and_is_scored_and_prompted_as_transformers_has_it(tmp_path, job, home, capsys):
    summary = train(tmp_path, *job, *NARROW)
    assert "no speed on a CPU" in capsys.readouterr().out and not (tmp_path / "checkpoints/blocks").exists()
    assert_scored_as_shipped(summary, tmp_path, home / "llama", home)
    stored, dense = (load_file(folder / "model.safetensors") for folder in (tmp_path / "model", home / "llama"))
    assert stored["model.layers.0.mlp.up_proj.weight_packed"].nbytes == 64 * 32 * 3 / 8
    assert all(stored[key].equal(dense[key]) for key in dense if "proj" not in key) and "lm_head.weight" not in stored
    assert {most_levels(weight, 16) for weight in block_weights(tmp_path / "model").values()} == {8}
    assert summary["exported"]["bytes"] == (tmp_path / "model/model.safetensors").stat().st_size

    assert main(["eval", str(tmp_path), f"data.test={home / 'test.txt'}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(summary["exported"]["score"])
    assert main(["predict", str(tmp_path), "a dull", "--tokens", "3", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert len(answer["label"].split()) == 3 and 0 < answer["probability"] < 1


@pytest.mark.parametrize(
    ("family", "dtype", "changes"),
    [
        ("gpt2", torch.float32, {}),
        ("llama", torch.bfloat16, {}),
        ("falcon", torch.float32, {}),
        ("gpt_neox", torch.float16, {"tie_word_embeddings": False}),
        ("gemma2", torch.float32, {"sliding_window": 4, "head_dim": 8, "num_key_value_heads": 2}),
    ],
)
@pytest.mark.long
def test_families_and_precisions_are_pruned_and_rounded_together(tmp_path, job, home, family, dtype, changes):
    source = save_language_model(tmp_path / "source", family, dtype, steps=20, **changes)
    summary = train(run := tmp_path / "run", *job, f"model.name={source}", "prune=obs", *NARROW)
    assert_scored_as_shipped(summary, run, source, home)
    for weight in block_weights(run / "model").values():
        assert fullest_group(weight) == 2 and most_levels(weight, 16) <= 8
    assert {t.dtype for t in load_file(run / "model/model.safetensors").values() if t.is_floating_point()} == {dtype}
    assert summary["exported"]["divergence"] < 0.05
    assert any("no smaller" in warning for warning in summary["warnings"]) == (family in ("gpt2", "falcon"))


@pytest.mark.parametrize(
    "ladder",
    [
        ["prune=asp", "prune=obs blocks.solver=sparsegpt", "prune=obs blocks.aim=own", "prune=obs"],
        [f"quant=ptq quant.weight_bits=2 quant.rounding={rule}" for rule in ("nearest", "gptq", "sequential")],
    ],
)
@pytest.mark.long
def test_each_method_loses_less_than_half_of_the_simpler_one(tmp_path, job, ladder):
    job = [*job, "calibration.samples=48"]  # on 12 windows, the seed decides between the two best roundings
    runs = [train(tmp_path / str(index), *job, *words.split()) for index, words in enumerate(ladder)]
    divergences = [summary["exported"]["divergence"] for summary in runs]
    assert min(simpler / better for simpler, better in pairwise(divergences)) > 2


def test_wanda_takes_the_same_share_of_each_output_by_its_inputs(tmp_path, job, home):
    train(tmp_path, *job, "prune=magnitude", "prune.score=wanda", "prune.sparsity=0.25")
    dense = block_weights(home / "llama")
    for name, weight in block_weights(tmp_path / "model").items():
        assert ((weight == 0).sum(1) == weight.shape[1] // 4).all() and weight.equal(dense[name] * (weight != 0))
    by_magnitude = dense[name].abs() > dense[name].abs().kthvalue(weight.shape[1] // 4, keepdim=True).values
    assert not by_magnitude.equal(weight != 0)


@pytest.mark.long
def test_a_killed_run_goes_on_at_its_block_unless_the_text_has_changed(tmp_path, job, home, capsys, monkeypatch):
    text = shutil.copy(home / "train.txt", tmp_path)
    words, written, write = [*job, f"data.train={text}", "prune=obs", *NARROW], [], BlockOutcomes.write
    train(tmp_path / "whole", *words)

    def counted(self, part, outcome):
        write(self, part, outcome)
        written.extend({str(part)} - {OUTSIDE})
        if written == ["0"]:
            send(signal.SIGTERM)

    monkeypatch.setattr(BlockOutcomes, "write", counted)
    assert main(["train", *words, f"hydra.run.dir={tmp_path / 'parts'}"]) == 143
    (tmp_path / "train.txt").write_text(prose(2000, 5))
    assert main(["train", f"resume={tmp_path / 'parts'}"]) == 1 and "text changed" in capsys.readouterr().err
    moved = [f"data.train={home / 'train.txt'}", f"hydra.run.dir={tmp_path / 'moved'}"]
    assert main(["train", f"resume={tmp_path / 'parts'}", *moved]) == 0 and written == ["0", "1"]
    assert len({(tmp_path / run / "model/model.safetensors").read_bytes() for run in ("whole", "moved")}) == 1


@pytest.mark.long
def test_a_run_that_stopped_between_blocks_minds_edits_and_keeps_its_plan(tmp_path, job, capsys, monkeypatch):
    code, write = tmp_path / "my_levels.py", BlockOutcomes.write
    code.write_text("def score(weight):\n    return weight.abs()\n")
    monkeypatch.syspath_prepend(tmp_path)
    words = [*job, "prune=magnitude", "prune.score=my_levels.score", "quant=ptq", "quant.size_budget=0.6"]

    def stop(self, part, outcome):
        write(self, part, outcome)
        if part == 0:
            send(signal.SIGTERM)

    monkeypatch.setattr(BlockOutcomes, "write", stop)
    assert main(["train", *words, f"hydra.run.dir={tmp_path / 'stopped'}"]) == 143
    code.write_text("def score(weight):\n    return weight.square()\n")
    again = [
        "train",
        f"resume={tmp_path / 'stopped'}",
        "prune.score=my_levels.score",
        f"hydra.run.dir={tmp_path / 'b'}",
    ]
    assert main(again) == 1 and "my_levels.py: it has changed" in capsys.readouterr().err
    assert main([*again, "accept_changes=true"]) == 0
    assert len({(tmp_path / run / "plan_bits.json").read_text() for run in ("stopped", "b")}) == 1


def test_a_size_budget_gives_mixed_widths_and_the_head_joins_when_asked(tmp_path, job, home):
    words = ["quant=ptq", "quant.size_budget=24000", "blocks.also=[lm_head]", "quant.exclude=[*.0.self_attn.k_proj]"]
    summary = train(tmp_path, *job, *words)
    bits = {row["name"]: row["weight_bits"] for row in summary["layers"]}
    assert 21000 < summary["exported"]["bytes"] <= 24000 and len(set(bits.values())) > 3
    assert summary["dense"]["bytes"] == sum(t.nbytes for t in load_file(home / "llama/model.safetensors").values())
    assert (bits["lm_head"], bits["model.layers.0.self_attn.k_proj"]) == (8, 32)
    for block in ("model.layers.0", "model.layers.1"):  # as vLLM joins them
        assert len({bits[f"{block}.self_attn.{name}_proj"] for name in "qkv"}) == 1
        assert bits[f"{block}.mlp.gate_proj"] == bits[f"{block}.mlp.up_proj"]
    assert_scored_as_shipped(summary, tmp_path, home / "llama", home)


@pytest.mark.parametrize(
    ("words", "dtype"), [("quant.activation_bits=8", torch.int8), ("quant.format=fp8", torch.float8_e4m3fn)]
)
@pytest.mark.long
def test_servers_formats_are_scored_with_their_rounded_activations(tmp_path, job, home, words, dtype):
    summary = train(tmp_path, *job, "quant=ptq", words)
    assert load_file(tmp_path / "model/model.safetensors")["model.layers.0.mlp.up_proj.weight"].dtype == dtype
    described = read_json(tmp_path / "model/config.json")["quantization_config"]
    assert described["config_groups"]["group_0"]["input_activations"]["dynamic"] and "lm_head" in described["ignore"]
    expected = plain_scores(tmp_path / "model", home / "llama", home / "test.txt")
    assert summary["exported"]["divergence"] == pytest.approx(expected[2], rel=0.1)
    assert {row["activation_bits"] for row in summary["layers"]} == {8}


def test_a_users_mask_and_rounding_rule_run_block_by_block(tmp_path, job, home, capsys):
    words = ["prune=custom", "prune._target_=ideas.stripes", "prune.exclude=[*.1.*]", "quant=custom"]
    summary = train(tmp_path, *job, *words, "quant._target_=ideas.even_levels", "quant.weight_bits=4")
    assert "whole model" not in capsys.readouterr().out and not (tmp_path / "checkpoints/last.ckpt").exists()
    assert_scored_as_shipped(summary, tmp_path, home / "llama", home)
    for name, weight in block_weights(tmp_path / "model").items():
        assert most_levels(weight, weight.shape[1]) <= 7 and bool(weight[:, 1::2].any()) == (".1." in name)


def test_options_that_the_block_solver_lacks_go_through_the_callback(tmp_path, job, home):
    summary = train(tmp_path, *job, "prune=asp", "prune.permute=true", *NARROW)
    plain = train(tmp_path / "plain", *job, "prune=asp", *NARROW)
    assert_scored_as_shipped(summary, tmp_path, home / "llama", home)
    assert {fullest_group(weight) for weight in block_weights(tmp_path / "model").values()} == {2}
    assert plain["exported"]["divergence"] != summary["exported"]["divergence"] < 2 * plain["exported"]["divergence"]


def test_a_removed_block_is_made_up_for_by_the_one_before(tmp_path, job, home):
    runs = [
        train(tmp_path / flag, *job, "shrink=blocks", "shrink.count=1", f"shrink.refit={flag}")
        for flag in ("false", "true")
    ]
    assert_scored_as_shipped(runs[1], tmp_path / "true", home / "llama", home)
    assert (
        len(loaded(tmp_path / "true/model").model.layers) == 1
        and runs[1]["compressed"]["macs"] < 0.6 * runs[1]["dense"]["macs"]
    )
    assert runs[1]["exported"]["divergence"] < runs[0]["exported"]["divergence"] / 2


@pytest.mark.long
def test_each_expert_is_rounded_from_its_own_tokens(tmp_path, job, home):
    source = save_language_model(tmp_path / "source", "mixtral", num_key_value_heads=2, num_local_experts=4)
    words = [*job, f"model.name={source}", *NARROW[:3], "quant.exclude=[*.self_attn.*]", "calibration.samples=48"]
    nearest, solved = (train(tmp_path / rule, *words, f"quant.rounding={rule}") for rule in ("nearest", "sequential"))
    assert_scored_as_shipped(solved, tmp_path / "sequential", source, home)
    assert solved["exported"]["divergence"] < nearest["exported"]["divergence"] / 2
    stored = load_file(tmp_path / "sequential/model/model.safetensors")
    assert {key.partition("weight_")[0].removesuffix("weight") for key in stored} == {
        key.removesuffix("weight") for key in load_file(source / "model.safetensors")
    }
    assert stored["model.layers.1.block_sparse_moe.experts.3.w1.weight_packed"].nbytes == 64 * 32 * 3 / 8


@pytest.mark.long
def test_experts_are_packed_where_the_other_layers_have_zero_points(tmp_path, job, home):
    source = save_language_model(tmp_path / "source", "mixtral", num_key_value_heads=2, num_local_experts=4)
    summary = train(
        tmp_path / "run", *job, f"model.name={source}", *NARROW[:3], "quant.weight_bits=4", "quant.symmetric=false"
    )
    assert_scored_as_shipped(summary, tmp_path / "run", source, home)
    stored = load_file(tmp_path / "run/model/model.safetensors")
    assert "model.layers.1.block_sparse_moe.experts.3.w1.weight_packed" in stored
    assert {name.split(".")[3] for name in stored if "zero_point" in name} == {"self_attn"}
    assert any("symmetric" in note["reason"] for note in summary["remarks"])


@pytest.mark.long
def test_the_language_part_of_a_model_that_also_takes_images_is_taken(tmp_path, job, home):
    from language import SMALL, tokenizer
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    text = SMALL | {"vocab_size": 32, "head_dim": 8, "num_key_value_heads": 2, "max_position_embeddings": 32}
    whole = Gemma3ForConditionalGeneration(
        Gemma3Config(text_config=text, vision_config=SMALL | {"image_size": 32}, mm_tokens_per_image=4)
    )
    for part in (whole, tokenizer()):
        part.save_pretrained(tmp_path / "source")
    train(tmp_path / "run", *job, f"model.name={tmp_path / 'source'}", "quant=ptq")
    tokens = torch.randint(17, (2, 9))
    torch.testing.assert_close(loaded(tmp_path / "run/model")(tokens).logits, whole(tokens).logits, rtol=0, atol=0.01)


def test_chats_go_through_the_template_and_none_is_both_trained_on_and_tested(tmp_path):
    import pyarrow.parquet
    from language import bpe_tokenizer

    from paring.tasks.causal_lm.text_windows import read_texts, text_windows

    system = {"role": "system", "content": prose(60, 99)}
    rows = [{"messages": [system, {"role": "user", "content": prose(9, number)}]} for number in range(12)]
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    chats, tokenizer = read_texts(tmp_path / "a.jsonl", bpe_tokenizer()), bpe_tokenizer()
    assert chats == read_texts(tmp_path / "a.parquet", tokenizer)
    assert chats[3] == tokenizer.apply_chat_template(rows[3]["messages"], tokenize=False)
    overlapping, apart = (
        text_windows({"train": part, "test": chats[:4]}, {"batch_size": 1}, tokenizer, 32)
        for part in (chats, chats[4:])
    )
    assert overlapping.fingerprint == apart.fingerprint and apart.size("train") > apart.size("test")


def test_a_scan_measures_what_a_run_does(tmp_path, job):
    scan = ["sensitivity.kinds=[nm]", "sensitivity.samples=8", "sensitivity.exclude=[*.self_attn.*]"]
    assert main(["sensitivity", *job, *scan, f"hydra.run.dir={tmp_path / 'scan'}"]) == 0
    table = read_json(tmp_path / "scan/sensitivity.json")
    others = "prune.exclude=[*.self_attn.*,*.0.*,*gate_proj,*down_proj]"
    validation = train(tmp_path / "run", *job, "prune=asp", others)["validation"]
    assert len(table["layers"]) == 6 and table["baseline"] == pytest.approx(validation["dense"])
    assert table["layers"]["model.layers.1.mlp.up_proj"][1]["perplexity"] == pytest.approx(validation["exported"])


@pytest.mark.long
def test_a_sweep_gives_a_table_and_curves(tmp_path, job, capsys):
    words = [*job[:-1], "quant=ptq", "quant.weight_bits=2,8", "logger.log_model=true", f"hydra.sweep.dir={tmp_path}"]
    assert main(["train", "-m", *words]) == 0
    assert "Perplexity" in (shown := capsys.readouterr().out) and "faster" not in shown
    (summary,) = wandb_runs(tmp_path)
    narrow, wide = sorted(wandb_table(summary, "sweep/perplexity_vs_bytes_table"), key=lambda row: row["bytes"])
    assert narrow["perplexity"] > wide["perplexity"]
    assert not [w for path in tmp_path.glob("*/summary.json") for w in read_json(path)["warnings"]]


@pytest.mark.long
def test_fine_tuning_keeps_masks_and_grids_and_resumes_exactly(tmp_path, job, home):
    words = [
        *job,
        "prune=asp",
        *NARROW[1:],
        "quant.weight_bits=4",
        "quant=qat",
        "distill=kd",
        "trainer.max_epochs=2",
        "optim.lr=1e-3",
    ]
    summary = train(tmp_path / "whole", *words)
    assert_scored_as_shipped(summary, tmp_path / "whole", home / "llama", home)
    assert summary["compressed"]["score"] == pytest.approx(summary["exported"]["score"], rel=1e-4)
    for weight in block_weights(tmp_path / "whole/model").values():
        assert fullest_group(weight) == 2 and most_levels(weight, 16) <= 16
    assert read_json(tmp_path / "whole/model/generation_config.json")["eos_token_id"] == [4, 3]
    untrained = train(tmp_path / "untrained", *job, "prune=asp", *NARROW, "quant.rounding=nearest")
    assert summary["exported"]["divergence"] < untrained["exported"]["divergence"] / 2
    with signal_at(17):
        assert main(["train", *words, f"hydra.run.dir={tmp_path / 'parts'}"]) == 143
    assert main(["train", f"resume={tmp_path / 'parts'}"]) == 0
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("data.sequence_length=33", "beyond the model's 32 positions"),
        ("quant=ptq quant.group_size=24", "does not divide the 32 inputs"),
        ("quant=qat quant.group_size=24", "does not divide the 32 inputs"),
        ("quant=ptq quant.overrides={lm_head:{weight_bits:4}}", "name it in blocks.also"),
        ("quant=ptq quant.activation_bits=8 quant.weight_bits=4", "activations stay float"),
        ("quant=ptq quant.size_budget=0.01", "narrowest widths"),
        ("shrink=channels", "needs layers or inputs of other sizes"),
        ("prune=obs blocks.also=[lm_head]", "not collected outside the blocks, as for lm_head"),
        ("blocks.also=[head]", "matches no layer outside"),
        ("data.test=/no/such.txt", "does not exist"),
    ],
)
def test_a_mistake_is_named(tmp_path, job, capsys, words, cause):
    assert main(["train", *job, *words.split(), f"hydra.run.dir={tmp_path}"]) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "checkpoints").exists()


def test_what_an_experiment_sets_is_kept_although_it_is_the_usual_default(tmp_path, job):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nprune: {scope: global}\n")
    words = [*job, "prune=magnitude", "quant=ptq"]
    config = config_of(*words, "experiment=mine", config_dir=str(tmp_path))
    assert (config["prune"]["scope"], config["quant"]["weight_bits"]) == ("global", 8)
    assert config_of(*words)["prune"]["scope"] == "uniform"


@pytest.mark.parametrize(
    ("words", "epochs"), [("", 0), ("quant.weight_bits=4", 1), ("prune=obs", 1), ("blocks.epochs=1", 1)]
)
def test_blocks_are_tuned_unless_they_are_only_rounded_finely(job, words, epochs):
    assert config_of(*job, "quant=ptq", *words.split())["blocks"]["epochs"] == epochs


def test_the_copy_of_a_packed_block_is_freed_without_the_collector(tmp_path, job):
    train(tmp_path, *job, *NARROW, "quant.rounding=nearest")
    settings = {**config_of(*job)["model"], "name": str(tmp_path / "model")}
    stack = Stack(load_language_model(ModelConfig(settings), quantized=True), torch.device("cpu"))
    (states,) = stack.first_states(torch.ones(1, 8, dtype=torch.long))
    gc.disable()
    try:
        (block := stack.block(0))(states)
        weights = [weakref.ref(weight) for weight in block.parameters()]
        del block
        assert {weight() is None for weight in weights} == {True}
    finally:
        gc.enable()


@torch.no_grad()
def test_a_block_keeps_a_forward_of_its_own_when_the_model_is_taken_apart():
    model, tokens = random_language_model(), torch.arange(8)[None]
    first = model.model.layers[0]
    first.forward = own = MethodType(lambda self, x, **options: x + type(self).forward(self, x, **options), first)
    expected = model(tokens).logits
    stack = Stack(as_language_model(model), torch.device("cpu"))
    (states,) = stack.first_states(tokens)
    for index in range(len(stack)):
        states = stack.block(index)(states)
    assert first.forward is own and model.model.layers[0] is first
    torch.testing.assert_close(stack.logits(states), expected)


def test_a_model_that_gives_nan_is_refused_for_that_reason():
    model = random_language_model()
    model.lm_head.weight.data[0] = math.nan
    with pytest.raises(ValueError, match="NaN or infinite"):
        Stack(as_language_model(model), torch.device("cpu"))


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "mine"

class MineForCausalLM(LlamaForCausalLM):
    config_class = Config
"""


@pytest.mark.long
def test_a_trusted_models_code_ships_in_its_folder_and_predict_does_not_run_it(
    tmp_path, job, home, capsys, monkeypatch
):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(home / "llama", tmp_path / "mine")
    (folder / "mine.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.MineForCausalLM"}
    config = read_json(folder / "config.json") | {"model_type": "mine", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    own = train(tmp_path / "own", *job, *NARROW, f"model.name={folder}", "model.trust_remote_code=true")
    assert own["exported"]["score"] == pytest.approx(train(tmp_path / "plain", *job, *NARROW)["exported"]["score"])
    assert (tmp_path / "own/model/mine.py").read_text() == OWN_CODE
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "own"), "a dull"]) == 1
    assert "eval and predict never run" in capsys.readouterr().err


def test_predict_refuses_a_language_models_graph_without_opening_it(tmp_path):
    file = ShippedFile(tmp_path / "model.pt2", {"preprocessing": {}, "classes": []}, TARGETS["cuda"], only_graph)
    with pytest.raises(ParingError, match="gives a language model's logits"):
        handler_of("causal_lm").predict(file, ["a dull"], 1)
