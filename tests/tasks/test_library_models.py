"""A model computes here what it does in its own library, or is refused with the cause."""

import onnxruntime
import pytest
import torch
from language import bpe_tokenizer, prose, random_language_model, save_text_model
from running import config_of, job_of
from torch import nn

import paring
from paring.errors import ParingError
from paring.graph.state import require_stateless
from paring.reports.terminal import Bars
from paring.run.baseline import dense_baseline
from paring.run.given import Given, own_copy
from paring.tasks.class_scores import logits_of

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
    return Given(own_copy(model), data)(config_of("model=given", "data=given"), Bars(enabled=False))


@pytest.mark.processes
@pytest.mark.parametrize("width", [16, 32])
def test_a_prompt_a_residual_and_a_cut_vector_are_as_in_encode(tmp_path, encoder, width):
    (theirs := sentence_model(encoder, width)).save(str(tmp_path / "model"))
    (tmp_path / "texts.csv").write_text("\n".join(["text", *(text.replace("\n", " ") for text in TEXTS)]))
    words = "model=hf", f"model.name={tmp_path / 'model'}", "data=table", f"data.root={tmp_path / 'texts.csv'}"
    job, given = job_of(*words, "task=embedding"), workload_of(theirs, TEXTS)
    wanted = theirs.encode(TEXTS[:5], convert_to_tensor=True)
    for model, data in ((dense_baseline(job), getattr(job.data, "inner", job.data)), (given.build(True), given.data)):
        ours = model.eval()(**data.encoder([(text,) for text in TEXTS[:5]]))
        torch.testing.assert_close(logits_of(ours), wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.processes
def test_an_encode_that_does_more_than_its_modules_is_refused(encoder):
    model = sentence_model(encoder)

    class Doubling(type(model)):
        def encode(self, texts, **options):
            return 2 * super().encode(texts, **options)

    model.__class__ = Doubling
    with pytest.raises(ParingError, match=r"encode\(\) gives other results"):
        workload_of(model, TEXTS)


@pytest.mark.processes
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


@pytest.mark.processes
def test_a_graph_module_with_a_scalar_input_ships_and_goes_through_torch_export(tmp_path):
    model, batches = Denoiser().eval(), [(torch.randn(8, 2, 6, 6), torch.tensor(step)) for step in range(12)]
    result = paring.compress(torch.fx.symbolic_trace(model), batches, QUICK, out=tmp_path)
    x, step = batches[5]
    (shipped,) = onnxruntime.InferenceSession(result.path).run(None, {"x": x.numpy(), "timestep": step.numpy()})
    torch.testing.assert_close(torch.from_numpy(shipped), model(x, step), atol=0.05, rtol=0)
    torch.testing.assert_close(torch.export.export(result.model, (x, step)).module()(x, step), result.model(x, step))


@pytest.mark.processes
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


@pytest.mark.processes
def test_two_test_samples_give_no_interval(tmp_path, capsys):
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 2))
    result = paring.compress(model, torch.randn(200, 64), QUICK, test=torch.randn(2, 64), out=tmp_path)
    assert "drop" in result.summary["exported"] and "drop_low" not in result.summary["exported"]
    assert "too few for an interval" in capsys.readouterr().out
