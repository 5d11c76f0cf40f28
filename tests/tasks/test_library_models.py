"""A model computes here what it does in its own library, or is refused with the cause."""

import json

import onnxruntime
import pytest
import running
import torch
from language import CHAT, bpe_tokenizer, prose, random_language_model, save_text_model, text_model, tokenizer
from networks import Residual, settled
from running import job_of, read_json, train
from torch import nn

import paring
from paring.config.schema import DataConfig
from paring.data.given import loaders_for
from paring.errors import ParingError
from paring.graph.statelessness import require_stateless
from paring.layers.copies import own_copy
from paring.run.baseline import dense_baseline
from paring.scoring.logits import logits_of
from paring.sources.pipelines import require_same_as_pipeline
from paring.targets.onnx.runtime import Session

QUICK = "export.latency_seconds=0 logger=none calibration.samples=32"
TEXTS = [prose(3 + number % 9, number) for number in range(60)]
PROMPT = {"prompts": {"query": "the film "}, "default_prompt_name": "query"}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(save_text_model(tmp_path_factory.mktemp("encoder")))


def sentence_model(encoder, width=16, **options):
    from sentence_transformers import SentenceTransformer, models

    steps = [models.Transformer(encoder), models.Pooling(32, include_prompt=False)]
    steps += [models.Dense(32, width, use_residual=True), models.Normalize()]
    return SentenceTransformer(modules=steps, truncate_dim=8, device="cpu", **PROMPT, **options)


def workload_of(model, data):
    return running.workload_of(own_copy(model), data)


@pytest.mark.long
@pytest.mark.parametrize("width", [16, 32])
def test_a_prompt_a_residual_and_a_cut_vector_are_as_in_encode(tmp_path, encoder, width):
    (theirs := sentence_model(encoder, width)).save(str(tmp_path / "model"))
    (tmp_path / "texts.csv").write_text("\n".join(["text", *(text.replace("\n", " ") for text in TEXTS)]))
    words = "model=hf", f"model.name={tmp_path / 'model'}", "data=table", f"data.root={tmp_path / 'texts.csv'}"
    job, given = job_of(*words, "task=embedding"), workload_of(theirs, TEXTS)
    wanted = theirs.encode(TEXTS[:5], convert_to_tensor=True)
    for model, data in (
        (dense_baseline(job), getattr(job.data, "inner", job.data)),
        (given.build(pretrained=True), given.data),
    ):
        ours = model.eval()(**data.encoder([(text,) for text in TEXTS[:5]]))
        torch.testing.assert_close(logits_of(ours), wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.long
def test_an_encode_that_does_more_than_its_modules_is_refused(encoder):
    model = sentence_model(encoder)

    class Doubling(type(model)):
        def encode(self, texts, **options):
            return 2 * super().encode(texts, **options)

    model.__class__ = Doubling
    with pytest.raises(ParingError, match=r"encode\(\) gives other results"):
        workload_of(model, TEXTS)


@pytest.mark.long
def test_a_cross_encoders_file_gives_what_its_predict_does(tmp_path, encoder):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(encoder, num_labels=1, device="cpu", model_kwargs={"ignore_mismatched_sizes": True})
    nn.init.normal_(model.model.classifier.weight)
    pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))
    result = paring.compress(model, pairs, QUICK, out=tmp_path)
    session = onnxruntime.InferenceSession(result.path)
    encoded = model.tokenizer(*pairs[0], return_tensors="np")
    (score,) = session.run(None, {port.name: encoded[port.name] for port in session.get_inputs()})
    assert score.item() == pytest.approx(model.predict(pairs[:1]).item(), abs=0.02)
    assert result.summary["metric"]["name"] == "rank"


class Stream(nn.Module):
    def __init__(self, remembers):
        super().__init__()
        self.layer, self.remembers, self.past = nn.Linear(4, 4), remembers, torch.zeros(1, 4)

    def forward(self, x):
        y, self.past = self.layer(x + self.remembers * self.past), x
        return y


def test_state_that_reaches_the_output_is_refused_by_name():
    require_stateless(Stream(remembers=False), torch.randn(1, 4))
    with pytest.raises(ParingError, match=r"keeps state .* in past"):
        require_stateless(Stream(remembers=True), torch.randn(1, 4))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(2, 8, 3, padding=1), nn.Conv2d(8, 2, 1)

    def forward(self, x, timestep):
        return self.last(self.first(x).relu()) * (1 + timestep / 10)


@pytest.mark.long
def test_a_graph_module_with_a_scalar_input_ships_and_goes_through_torch_export(tmp_path):
    model, batches = Denoiser().eval(), [(torch.randn(8, 2, 6, 6), torch.tensor(step)) for step in range(12)]
    result = paring.compress(torch.fx.symbolic_trace(model), batches, QUICK, out=tmp_path)
    x, step = batches[5]
    (shipped,) = onnxruntime.InferenceSession(result.path).run(None, {"x": x.numpy(), "timestep": step.numpy()})
    torch.testing.assert_close(torch.from_numpy(shipped), model(x, step), atol=0.05, rtol=0)
    torch.testing.assert_close(torch.export.export(result.model, (x, step)).module()(x, step), result.model(x, step))


@pytest.mark.long
def test_a_language_model_that_would_not_ship_as_it_is_says_why_before_the_work(tmp_path):
    def compress(model, *words):
        recipe = [*QUICK.split(), "data.max_length=16", *words]
        paring.compress(model, [prose(2000, 0)], recipe, tokenizer=bpe_tokenizer(), out=tmp_path)

    adapted, changed = random_language_model(), random_language_model()
    adapted.model.layers[0].self_attn.q_proj.lora_A = nn.Linear(4, 4)
    changed.config.intermediate_size //= 2
    with pytest.raises(ParingError, match="Merge them"):
        compress(adapted)
    with pytest.raises(ParingError, match="config describes other tensors"):
        compress(changed)
    with pytest.raises(ParingError, match="not collected outside the blocks"):
        compress(random_language_model(), "prune=obs", "blocks.also=[lm_head]")


@pytest.mark.long
def test_two_test_samples_give_no_interval(tmp_path, capsys):
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 2))
    result = paring.compress(model, torch.randn(200, 64), QUICK, test=torch.randn(2, 64), out=tmp_path)
    assert "drop" in result.summary["exported"] and "drop_low" not in result.summary["exported"]
    assert "too few for an interval" in capsys.readouterr().out


@pytest.mark.long
def test_padding_is_not_scored(tmp_path):
    import transformers

    model, encode = transformers.BertModel(text_model().config).eval(), tokenizer()
    scores = []
    for length in (16, 32):
        batches = [
            dict(encode(TEXTS[n : n + 10], padding="max_length", max_length=length, return_tensors="pt"))
            for n in range(0, 60, 10)
        ]
        recipe = f"{QUICK} prune=magnitude prune.sparsity=0.7 trainer.max_epochs=0"
        result = paring.compress(
            model, batches[2:], recipe, val=batches[:1], test=batches[1:2], out=tmp_path / str(length)
        )
        scores.append(result.summary["exported"]["score"])
    ours, theirs = (side(**batches[1])[0][batches[1]["attention_mask"].bool()] for side in (result.model, model))
    assert scores == pytest.approx([torch.cosine_similarity(ours, theirs).mean().item()] * 2, abs=1e-5)


@pytest.mark.long
def test_an_embedder_on_t5s_encoder_gives_its_vectors_as_an_object_and_from_its_folder(tmp_path):
    import transformers
    from sentence_transformers import SentenceTransformer, models

    config = transformers.T5Config(vocab_size=17, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path / "t5")
    tokenizer().save_pretrained(tmp_path / "t5")
    theirs = SentenceTransformer(modules=[models.Transformer(str(tmp_path / "t5")), models.Pooling(32)], device="cpu")
    theirs.save(str(tmp_path / "model"))
    (tmp_path / "texts.csv").write_text("\n".join(["text", *TEXTS]))
    words = "model=hf", f"model.name={tmp_path / 'model'}", "data=table", f"data.root={tmp_path / 'texts.csv'}"
    train(tmp_path / "folder", *words, "data.label=null", *QUICK.split())
    paring.compress(theirs, TEXTS, f"{QUICK} quant=none", out=tmp_path / "object")
    feed = dict(tokenizer()(TEXTS[:4], padding=True, return_tensors="np", return_token_type_ids=False))
    for run in ("folder", "object"):
        (vectors,) = onnxruntime.InferenceSession(tmp_path / run / "model.onnx").run(None, feed)
        assert vectors == pytest.approx(theirs.encode(TEXTS[:4]), abs=1e-4)


def test_a_classifier_that_reads_its_padding_is_refused(encoder, tables):
    job = job_of("model=hf", f"model.name={encoder}", "data=table", f"data.root={tables}", "data.label=label")
    require_same_as_pipeline(model := text_model(steps=20), job.data)
    model.register_forward_pre_hook(lambda _, args, given: (args, given | {"attention_mask": None}), with_kwargs=True)
    with pytest.raises(ParingError, match="pipeline"):
        require_same_as_pipeline(model, job.data)


@pytest.mark.long
def test_an_onnx_file_is_compressed_through_onnx2torch(tmp_path):
    import onnx2torch

    model, images = settled(Residual()), torch.randn(60, 3, 8, 8)
    torch.onnx.export(
        model,
        (images[:2],),
        tmp_path / "given.onnx",
        opset_version=17,
        dynamo=False,
        input_names=["x"],
        dynamic_axes={"x": {0: "batch"}},
    )
    result = paring.compress(onnx2torch.convert(tmp_path / "given.onnx"), images, QUICK, out=tmp_path / "run")
    assert result.summary["coverage"]["quantized"] > 0.9
    (scores,) = (session := onnxruntime.InferenceSession(result.path)).run(
        None, {session.get_inputs()[0].name: images.numpy()}
    )
    assert (torch.tensor(scores) - model(images)).norm() < 0.05 * model(images).norm()


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.head = nn.GRU(4, 16), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.memory(x)[0][-1])


class OneGraph(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 3)

    def forward(self, nodes, links):
        return (links @ self.body(nodes)).mean(0, keepdim=True)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("kind", [TimeFirst, OneGraph])
def test_inputs_whose_first_axis_is_no_batch_are_refused_with_that_cause(tmp_path, kind, labelled):
    def batch():
        inputs = [torch.randn(7, 5, 4)] if kind is TimeFirst else [torch.randn(7, 4), torch.rand(7, 7)]
        return (*inputs, torch.randint(3, (5 if kind is TimeFirst else 1,))) if labelled else tuple(inputs)

    with pytest.raises(ParingError, match="first axis"):
        paring.compress(kind(), [batch() for _ in range(12)], QUICK, out=tmp_path)


def test_a_file_that_is_wrong_on_silence_alone_is_refused(tmp_path, monkeypatch):
    class Logarithm(nn.Linear):
        def forward(self, x):
            return super().forward((x.square() + 1e-9).log())

    paring.export_onnx(model := nn.Sequential(Logarithm(8, 4)), torch.randn(2, 8), tmp_path / "right.onnx")
    run = Session.run
    monkeypatch.setattr(
        Session, "run", lambda self, feed: run(self, {k: x + (x == 0).astype(x.dtype) / 99 for k, x in feed.items()})
    )
    with pytest.raises(ParingError, match="on an input of zeros"):
        paring.export_onnx(model, torch.randn(2, 8), tmp_path / "wrong.onnx")


@pytest.mark.long
def test_the_language_part_of_a_multimodal_model_ships_with_its_class_and_its_template(tmp_path):
    import transformers

    text = random_language_model("gemma3_text").config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 32, "patch_size": 8}, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    bpe_tokenizer("gemma").save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "chat_template.jinja").unlink()
    (tmp_path / "model" / "chat_template.json").write_text(json.dumps({"chat_template": CHAT}))
    (tmp_path / "text.txt").write_text(prose(900, 0))
    words = ["model=hf", f"model.name={tmp_path / 'model'}", "data=text", f"data.train={tmp_path / 'text.txt'}"]
    words += ["data.sequence_length=32", "quant=ptq", "quant.weight_bits=3", "quant.symmetric=false", "logger=none"]
    summary = train(tmp_path / "run", *words, "calibration.samples=4")
    shipped = read_json(tmp_path / "run" / "model" / "config.json")
    assert shipped["architectures"] == ["Gemma3ForCausalLM"]
    assert shipped["quantization_config"]["config_groups"]["group_0"]["weights"]["symmetric"]
    assert "vLLM loads zero points only with 4 or 8 bits" in str(summary["remarks"])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run" / "model").chat_template == CHAT


def test_each_split_of_a_list_of_batches_sorted_by_class_has_every_class():
    batches = [(torch.randn(20, 4), torch.full((20,), index // 5)) for index in range(20)]
    settings = {"batch_size": 8, "val_share": 0.1, "test_share": 0.1, "split_seed": 0}
    for loader in loaders_for(batches, None, None, DataConfig(settings)).loaders.values():
        assert torch.cat([labels for _, labels in loader]).unique().tolist() == [0, 1, 2, 3]
