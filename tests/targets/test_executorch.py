"""`model.pte`: it computes what training simulated, on the kernels that it is meant for, in ExecuTorch's runtime."""

import json
import subprocess
import sys

import networks
import pytest
import structures
import torch
from networks import settled
from running import assert_parity, backend, config_of, read_json, train
from torch import nn
from torchvision.ops import Permute, batched_nms

import paring
from paring.cli.main import main
from paring.errors import ParingError
from paring.layers.compressed import compressed_layers
from paring.layers.quantizers.dynamic import DynamicQuantizer
from paring.targets.executorch.library import import_executorch
from paring.targets.graphs import ExportOptions, Graph

pytestmark = pytest.mark.filterwarnings("ignore:prune reached only")
X, UNSEEN = torch.randn(2, 48, 3, 8, 8, generator=torch.Generator().manual_seed(0))
TUNED = {"runtime": "executorch", "placement": "auto", "activation_grid": "auto", "smoothing": True}


def quantized(model, example=X, **options):
    paring.fold_bn(settled(model), example_input=example)
    paring.quantize(model, example_input=example, **TUNED | options)
    paring.calibrate(model, [example])
    return model


def written(model, tmp_path, example=X, **options):
    return backend("executorch").write({"model": Graph(model, example[:1], ExportOptions(**options))}, tmp_path)


def in_own_runtime(path, *inputs):
    """The first output, from ExecuTorch's runtime with none of Paring's code around it."""
    import_executorch()
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    return program.load_method("forward").execute([x.contiguous() for x in inputs])[0]


def first_output(file, inputs):
    return next(iter(file.predict(inputs).values()))


def uneven(model):
    """Give the channels of each norm very different sizes, as pretrained mobile networks have."""
    for module in settled(model).modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.data *= torch.logspace(-1.2, 0.8, module.num_features)
    return model


def test_a_pruned_network_runs_wholly_in_xnnpack_with_parings_own_levels(tmp_path):
    model = settled(networks.Residual())
    paring.prune_nm(model, example_input=X)
    file = written(quantized(model), tmp_path)
    assert file.written.details == {"largest": {"batch": 64}, "portable_operators": {}}
    assert file.count_layers() == {"integer_layers": 5, "float_layers": 0}
    assert_parity(in_own_runtime(file.path, UNSEEN), model(UNSEEN))
    content = file.path.read_bytes()
    for layer in compressed_layers(model).values():
        weight, _, scale, _ = layer.deployed()
        levels = (layer.smoothed(weight) / scale.reshape(-1, *[1] * (weight.dim() - 1))).round().to(torch.int8)
        assert levels.movedim(1, -1).contiguous().numpy().tobytes() in content  # XNNPACK has the input channels last


@pytest.mark.long
@pytest.mark.parametrize("make", [networks.hard_gated, networks.soft_gated])
@pytest.mark.parametrize("has_factors", [False, True])
def test_gates_are_simulated_as_xnnpack_computes_them(tmp_path, make, has_factors):
    model = uneven(make())
    paring.fold_bn(model, example_input=X)
    paring.quantize(model, example_input=X, **TUNED | {"smoothing": has_factors})
    paring.calibrate(model, [X])
    gates = [module for module in model.modules() if getattr(module, "function", None) in ("silu", "hardswish")]
    assert any(gate.has_factors for gate in gates) == has_factors
    file = written(model, tmp_path)
    assert not file.written.details["portable_operators"] and not file.count_layers()["float_layers"]
    assert_parity(first_output(file, UNSEEN), model(UNSEEN))


@pytest.mark.long
def test_a_layer_that_runs_twice_rounds_its_input_at_run_time_even_between_fixed_grids(tmp_path):
    model = quantized(networks.Shared())
    assert isinstance(model.twice.input_quantizer, DynamicQuantizer)
    expected = model(UNSEEN).detach()
    errors = (first_output(written(model, tmp_path), UNSEEN) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 1e-5


SHAPES = {
    "mobile": networks.Mobile,
    "pre_activation": networks.PreActivation,
    "untraceable": networks.Untraceable,
    "attending": networks.Attending,
    "mixed": networks.Mixed,
    "padded": lambda: nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(8, 8, 2, padding="same"),
        networks.head(8, 3),
    ),
    "permuted": lambda: nn.Sequential(
        Permute([0, 1, 3, 2]), nn.Conv2d(3, 8, (1, 3)), Permute([0, 2, 1, 3]), nn.Conv2d(8, 4, 3), nn.Flatten()
    ),
    "signal": lambda: nn.Sequential(nn.Flatten(1, 2), networks.signal_net(in_channels=24)[:-1], nn.Linear(32, 3)),
    **{name: make for name, make in structures.STRUCTURES.items() if name not in ("volumes", "yolo_split")},
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name,
            marks=pytest.mark.long if name in ("mobile", "unet", "mixed", "padded", "permuted") else pytest.mark.slow,
        )
        for name in SHAPES
    ],
)
@pytest.mark.parametrize("placement", ["auto", "inputs"])
@pytest.mark.filterwarnings("ignore::paring.ParingWarning")
def test_other_structures_agree_with_their_simulation(tmp_path, name, placement):
    model = quantized(SHAPES[name](), placement=placement)
    file = written(model, tmp_path)
    assert file.count_layers()["integer_layers"]
    expected = model(UNSEEN).detach()
    assert (first_output(file, UNSEEN) - expected).norm() < 0.01 * expected.norm()


def test_each_token_is_rounded_to_its_own_range_and_groups_have_scales_of_16_bits(tmp_path):
    tokens = torch.randn(8, 5, 64) * torch.logspace(-2, 2, 5)[:, None]
    model = quantized(nn.Sequential(nn.Linear(64, 256, bias=False)), tokens, weight_bits=4, group_size=32)
    assert isinstance(model[0].input_quantizer, DynamicQuantizer)
    file = written(model, tmp_path, tokens)
    expected = model(tokens).detach()
    errors = (first_output(file, tokens) - expected).norm(dim=2) / expected.norm(dim=2)
    assert errors.median() < 1e-5 and errors.max() < 0.01
    assert file.size < 0.75 * model[0].weight.numel() + 3000


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "conv",
    [
        nn.Conv2d(3, 8, 1),
        nn.Conv2d(3, 8, 1, stride=2),
        nn.Conv2d(3, 8, 1, padding=1),
        nn.Conv2d(3, 8, (2, 3), padding="same", dilation=(3, 1)),
        nn.ConvTranspose2d(3, 8, 1),
        nn.ConvTranspose2d(3, 8, 2, stride=2),
    ],
    ids=str,
)
def test_a_convs_input_is_rounded_at_run_time_as_xnnpack_rounds_it(tmp_path, conv):
    model = quantized(nn.Sequential(conv), placement="inputs")
    expected = model(UNSEEN).detach().flatten(1)
    errors = (first_output(written(model, tmp_path), UNSEEN).flatten(1) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 1e-5


@pytest.mark.long
@pytest.mark.parametrize(("options", "bytes_per_weight"), [({}, 1.2), ({"weight_bits": 4, "group_size": 32}, 0.7)])
def test_a_table_is_stored_as_integers_and_takes_any_length_up_to_its_bound(tmp_path, options, bytes_per_weight):
    tokens = torch.randint(2000, (4, 6))
    model = quantized(nn.Sequential(nn.Embedding(2000, 64), nn.Linear(64, 4)), tokens, **options)
    file = written(model, tmp_path, tokens, dynamic_axes={"input": {1: "length"}}, largest={"length": 40})
    assert file.size < bytes_per_weight * 2000 * 64
    for length in (1, 40):
        unseen = torch.randint(2000, (3, length))
        torch.testing.assert_close(first_output(file, unseen), model(unseen), rtol=0, atol=0.02)
    with pytest.raises(ParingError, match="length of at most 40, not 41"):
        file.predict(torch.zeros(1, 41, dtype=torch.int64))


def test_an_axis_without_a_bound_is_refused(tmp_path):
    with pytest.raises(ParingError, match=r"export.largest=\{side:SIZE\}"):
        written(networks.per_pixel(3).eval(), tmp_path, dynamic_axes={"input": {2: "side"}})
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_bounds_that_need_more_memory_than_a_phone_has_are_refused_before_the_file_is_loaded(tmp_path):
    options = {"dynamic_axes": {"input": {1: "length"}}, "largest": {"length": 10**9}}
    with pytest.raises(ParingError, match="GB at the largest sizes"):
        written(nn.Sequential(nn.Linear(8, 8)).eval(), tmp_path, torch.randn(2, 6, 8), **options)


class Masked(nn.Module):
    def forward(self, x):
        visible = x[:, :, :1] > 0  # hides every key from some of the queries
        return nn.functional.scaled_dot_product_attention(x, x, x, visible & (x[:, None, :, 1] > -1))


@pytest.mark.long
def test_attention_gives_zeros_for_a_query_that_sees_no_key(tmp_path):
    x = torch.randn(4, 6, 8)
    model = nn.Sequential(nn.Linear(8, 8), Masked()).eval()
    assert not model(x).any(2).all()
    torch.testing.assert_close(first_output(written(model, tmp_path, x), x), model(x), rtol=1e-4, atol=1e-5)


class Dead(nn.Module):
    """One branch never fires, so that its scale is too far from the others' for an integer kernel."""

    def __init__(self):
        super().__init__()
        self.live, self.dead, self.head = nn.Conv2d(3, 8, 3), nn.Conv2d(3, 8, 3), nn.Conv2d(8, 2, 1)
        self.dead.bias.data.fill_(-100)

    def forward(self, x):
        return self.head(self.live(x) + self.dead(x).relu())


@pytest.mark.long
def test_a_dead_branch_does_not_break_the_runtime(tmp_path):
    model = quantized(Dead())
    torch.testing.assert_close(first_output(written(model, tmp_path), UNSEEN), model(UNSEEN), rtol=0, atol=0.03)


class Candidates(nn.Module):
    """Reads boxes and the scores of three classes from its input."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(7, 7)

    def forward(self, x):
        values = (3 * self.mix(x)).sigmoid()
        corner = values[..., :2] / 2
        return {"boxes": torch.cat([corner, corner + 0.2 + values[..., 2:4] / 4], 2), "scores": values[..., 4:]}


@pytest.mark.long
@pytest.mark.parametrize("best_only", [False, True])
def test_the_files_suppression_is_torchvisions(tmp_path, best_only):
    x, model = torch.randn(3, 60, 7), Candidates().eval()
    settings = {"iou": 0.4, "size": [10, 20], "least_score": 0.3, "best_only": best_only, "candidates": 500, "most": 50}
    found = written(model, tmp_path, x, suppression=settings).predict(x)
    for index, (boxes, scores) in enumerate(zip(*model(x).values(), strict=True)):
        counts = scores == scores.amax(1, keepdim=True) if best_only else scores > 0
        places, labels = (counts & (scores > 0.3)).nonzero().T
        kept = batched_nms(boxes[places], scores[places, labels], labels, 0.4)[:50]
        assert 3 < len(kept) < len(places) and not found["scores"][index, len(kept) :].any()
        assert found["labels"][index, : len(kept)].equal(labels[kept])
        torch.testing.assert_close(found["boxes"][index, : len(kept)], boxes[places][kept] * torch.tensor([20, 10] * 2))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("quant.weight_bits=12", "weight_bits above 8"),
        ("quant.activation_bits=4", "activations to 8 bits"),
        ("quant.overrides={fc:{activation_bits:16}}", "activations to 8 bits"),
        ("quant.symmetric=false", "no zero points"),
        ("quant.weight_bits=4 quant.group_size=16", "multiple of 32"),
        ("quant.group_size=32", "at most 4"),
        ("quant.size_budget=0.2", "size_budget"),
        ("quant.format=fp8", "target=cuda"),
    ],
)
def test_grids_without_a_kernel_are_refused_from_the_config(words, cause):
    with pytest.raises(ParingError, match=cause):
        config_of("target=executorch", "quant=ptq", *words.split())


@pytest.mark.long
def test_a_model_that_cannot_be_lowered_is_refused_before_the_work(tmp_path, tiny, capsys):
    words = [word.replace("networks.Residual", "networks.Unexportable") for word in tiny]
    assert main(["train", *words, "target=executorch", "quant=qat", f"hydra.run.dir={tmp_path}"]) == 1
    assert "bessel_j0" in capsys.readouterr().err and not (tmp_path / "checkpoints").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    "recipe",
    [
        "shrink=channels prune=asp quant=qat trainer.max_epochs=1",
        "shrink=blocks shrink.count=1 quant=ptq quant.float_layers=1 quant.activation_bits=null",
        "quant=lsq quant.weight_bits=4 trainer.max_epochs=1",
    ],
)
def test_methods_ship_and_the_commands_take_the_file(tmp_path, tiny, images, capsys, recipe):
    words = [word for word in tiny if not word.startswith("weights=")] + ["baseline.epochs=8", "baseline.lr=0.02"]
    words = [word.replace("networks.Residual", "networks.deep") for word in words]
    summary = train(run := tmp_path / "run", *words, "target=executorch", *recipe.split())
    exported = summary["exported"]
    assert exported["agreement"] > 0.95 and exported["integer_layers"] > exported["float_layers"]
    assert exported["bytes"] < 0.6 * summary["dense"]["bytes"] and exported["latency_ms"] > 0
    assert "The times are from this machine" in capsys.readouterr().out
    readme = (run / "README.md").read_text()
    assert "FloatArray(1 * 3 * 8 * 8)" in readme and "Tensor<Float>.zeros(shape: [1, 3, 8, 8])" in readme

    assert main(["eval", str(run / "model.pte"), f"data.root={images / 'test'}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["score"] == exported["score"]
    assert main(["export", str(run), "model._target_=networks.deep", "-o", str(tmp_path / "again")]) == 0
    x = UNSEEN[:2]
    assert in_own_runtime(tmp_path / "again" / "model.pte", x).equal(in_own_runtime(run / "model.pte", x))
    assert read_json(run / "summary.json")["file"]["name"] == "model.pte"


def test_timing_leaves_the_users_open_files_alone(tmp_path):
    import_executorch()
    from executorch.extension.pybindings.portable_lib import _threadpool_get_thread_count

    file = written(model := settled(networks.per_pixel(3)), tmp_path)
    threads = _threadpool_get_thread_count()
    (timing,) = backend("executorch").time([file], X[:1], threads=threads + 1, seconds=0, progress=None)
    assert timing.ms > 0 and _threadpool_get_thread_count() == threads
    torch.testing.assert_close(first_output(file, X), model(X), rtol=1e-4, atol=1e-5)


@pytest.mark.long
def test_importing_the_runtime_changes_neither_the_environment_nor_logging():
    script = (
        "import logging, os; from paring.targets.executorch.library import import_executorch;"
        "before = dict(os.environ); import_executorch(); assert dict(os.environ) == before;"
        "assert not logging.root.handlers"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_damaged_file_is_named(tmp_path, capsys):
    (tmp_path / "model.pte").write_bytes(b"not a program" * 20)
    assert main(["predict", str(tmp_path / "model.pte"), "image.png"]) == 1
    assert "no model.pte that Paring wrote" in capsys.readouterr().err
