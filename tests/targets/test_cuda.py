"""`target=cuda` without a GPU: the number formats, the file, and the choice of kernels on a stand-in."""

import json
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest
import torch
from language import prose, save_language_model
from networks import Mixed
from running import assert_resumes, backend, config_of, read_json, train
from tensor_cores import Recorded, recorded_graphs, stand_in
from torch import nn

import paring
from paring.cli.main import main
from paring.graph.calls import device_of, placed
from paring.targets.cuda import choice, device, kernels
from paring.targets.cuda.deployable import Deployment
from paring.targets.graphs import ExportOptions, Graph
from paring.targets.timing import wall_ms

pytestmark = pytest.mark.filterwarnings("ignore::paring.ParingWarning")
CUDA = backend("cuda")
TYPES = {"int": torch.int8, "fp8": torch.float8_e4m3fn}


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def compressed(format, **options):
    model, x = Mixed().eval(), torch.randn(16, 3, 8, 8)
    paring.prune_nm(model, example_input=x)
    paring.quantize(model, example_input=x, runtime="cuda", format=format, smoothing=True, **options)
    paring.calibrate(model, [x])
    return model, x


def off(actual, expected):
    return float((actual - expected.detach()).norm() / expected.detach().norm())


def test_fp8_has_e4m3s_levels_and_a_straight_through_gradient():
    layer, x = nn.Sequential(nn.Linear(64, 8, bias=False)), torch.randn(32, 64)
    weight = layer[0].weight.detach().clone()
    paring.quantize(layer, runtime="cuda", format="fp8")
    paring.calibrate(layer, [x])
    scales, step = weight.abs().amax(1, keepdim=True) / 448, layer[0].input_quantizer.scale()
    levels, inputs = (weight / scales).to(torch.float8_e4m3fn), (x / step).to(torch.float8_e4m3fn)
    torch.testing.assert_close(y := layer.eval()(x), inputs.float() @ levels.float().T * step * scales.T)
    y.sum().backward()
    torch.testing.assert_close(layer[0].weight.grad, (inputs.float() * step).sum(0).expand(8, -1))


def test_compensated_rounding_stays_on_fp8s_levels_keeps_the_mask_and_loses_less():
    x = torch.randn(512, 16) @ torch.randn(16, 64) + 0.1 * torch.randn(512, 64)
    paring.prune_nm(model := nn.Sequential(nn.Linear(64, 32)).eval())
    weight = model[0].deployed().weight.detach().clone()
    paring.quantize(model, runtime="cuda", format="fp8", weight_quantize_type="fixed", activation_quantize_type="fixed")
    paring.calibrate(model, [x])
    nearest = off(x @ model[0].deployed().weight.detach().T, x @ weight.T)
    paring.round_weights(model, [x])
    torch.testing.assert_close(model[0].weight, model[0].deployed().weight)
    assert paring.check_sparsity(model[0].weight) and off(x @ model[0].weight.detach().T, x @ weight.T) < 0.9 * nearest


@pytest.mark.parametrize("format", TYPES)
@pytest.mark.long
def test_the_file_holds_narrow_weights_and_needs_torch_alone(tmp_path, format):
    (model, x), path = compressed(format), tmp_path / "model.pt2"
    written = CUDA.write_graph(Graph(model, x, ExportOptions(samples=[x])), path)
    assert "only 1 x 1 convs have a narrow kernel" in next(
        n["reason"] for n in paring.skipped_layers(model) if n["method"] == "quant"
    )
    assert len(written.kernels) == 10 and written.figures["sparsity"] >= 0.5
    state = torch.export.load(path).state_dict
    narrow = [tensor for tensor in state.values() if tensor.dtype == TYPES[format]]
    assert len(narrow) == 10 and all(paring.check_sparsity(tensor.float()) for tensor in narrow)
    assert [name for name, tensor in state.items() if tensor.dim() > 1 and tensor.itemsize > 1] == [
        "model.stem.0.weight"
    ]
    with zipfile.ZipFile(path) as archive:
        assert not any(__file__.encode() in archive.read(name) for name in archive.namelist())
    with Recorded() as recorded:  # which insists on what a GPU does
        actual = torch.export.load(path).module()(x[:1])
    assert len(recorded.calls) == 10 and off(actual, model(x[:1])) < 0.1
    if format == "int":
        torch.save((x[:5], model(x[:5]).detach()), tmp_path / "pair.pt")
        script = "import sys, torch; sys.modules['paring'] = None; x, y = torch.load('pair.pt'); "
        script += "assert (torch.export.load('model.pt2').module()(x) - y).norm() < 0.05 * y.norm()"
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(("format", "name"), [("int", "int8"), ("fp8", "fp8")])
@pytest.mark.long
def test_each_layer_gets_the_kernel_that_is_fastest_for_it(tmp_path, format, name):
    def cost(operator, weights):
        """Narrow and sparse kernels pay for large layers only."""
        return {"_cslt_sparse_mm": 2000 + 0.1 * weights, "addmm": weights, "mm": weights}.get(
            operator, 900 + weights / 2
        )

    (model, x), path = compressed(format), tmp_path / "model.pt2"
    with stand_in(cost):
        written = CUDA.write_graph(Graph(model, x, ExportOptions(samples=[x], batch_size=4)), path)
        assert off(CUDA.open_graph(path)(x), model(x)) < 0.1
    chosen = {row["name"]: row["kernel"] for row in written.kernels}
    assert chosen["head"] == "bf16" and chosen["block.linear1"].endswith("2:4") and written.figures["sparsity"] >= 0.5
    assert all(row["ms"].keys() == {"bf16", "bf16 2:4", name, f"{name} 2:4"} for row in written.kernels)
    assert written.figures["sparsity_speedup"] > 1
    products = torch.export.load(path).graph.find_nodes(
        op="call_function", target=torch.ops.aten._cslt_sparse_mm.default
    )
    stored = [row["algorithm"] for row in written.kernels if "algorithm" in row]
    assert len({*map(tuple, stored)}) > 1 and all(node.args[5] is True for node in products)
    assert sorted(list(node.args[6:9]) for node in products) == sorted(stored)
    with pytest.raises(paring.ParingError, match="chosen on a GPU"):
        CUDA.open_graph(path)


@pytest.mark.long
def test_a_kernel_that_gives_other_results_is_left_out(tmp_path, monkeypatch):
    (model, x), original = compressed("int"), kernels.KernelLinear.multiplied
    monkeypatch.setattr(
        kernels.KernelLinear, "multiplied", lambda m, rows: original(m, rows) * (1 + 0.1 * m.kernel.sparse)
    )
    with stand_in(lambda op, _: {"_cslt_sparse_mm": 1, "_int_mm": 2}.get(op, 3)), pytest.warns(match="from the plain"):
        written = CUDA.write_graph(Graph(model, x, ExportOptions()), tmp_path / "model.pt2")
    assert {row["kernel"] for row in written.kernels} == {"int8"} and written.figures["sparsity_speedup"] == 1


def one_product(format, **options):
    model, x = nn.Sequential(nn.Linear(72, 40)).eval(), torch.randn(50, 72)
    paring.prune_nm(model)
    paring.quantize(model, runtime="cuda", format=format, example_input=x, **options)
    paring.calibrate(model, [x])
    (product,) = Deployment(model, x, x, x.device).products.values()
    return product, model, x


@pytest.mark.parametrize("format", TYPES)
@pytest.mark.parametrize("weights", ["channel_wise_abs_max", "abs_max", "fixed"])
def test_every_kernel_gives_the_models_result_in_contiguous_rows(format, weights):
    product, model, x = one_product(format, weight_quantize_type=weights)
    with stand_in(lambda *_: 1), Recorded():
        for kernel in (kernel for kernel in product.kernels() if kernel.narrow):
            layer = kernels.KernelLinear(product, kernel)
            assert off(y := layer(x), model(x)) < 0.006 and y.is_contiguous(), kernel
            assert layer.nonzeros().equal(product.weight != 0)
            if kernel.name == "fp8":
                assert layer.outer_scales is None and layer.outer_bias is None
                assert layer.inner_scales.dim() == (weights == "channel_wise_abs_max")


@pytest.mark.parametrize(("error", "fast"), [(0.005, True), (0.015, False)])
def test_fp8_accumulates_fast_only_where_the_result_holds(monkeypatch, error, fast):
    original = kernels.KernelLinear.multiplied

    def drifting(layer, rows):
        return original(layer, rows) * (1 + error * layer.kernel.fast_accumulation)

    monkeypatch.setattr(kernels.KernelLinear, "multiplied", drifting)
    with stand_in(lambda operator, _: 1 if operator == "_scaled_mm" else 2):
        times = choice.kernel_times({"layer": one_product("fp8")[0]}, {"layer": 64})
    assert choice.fastest(times["layer"]) == kernels.Kernel("fp8", fast_accumulation=fast)


def test_an_algorithm_that_fails_at_another_batch_size_is_not_stored(monkeypatch):
    original = kernels.KernelLinear.multiplied

    def fussy(layer, rows):
        if len(rows) != 64 and layer.kernel.algorithm != (0, 1, -1):
            raise RuntimeError("invalid value")
        return original(layer, rows)

    monkeypatch.setattr(kernels.KernelLinear, "multiplied", fussy)
    with stand_in(lambda *_: 1), pytest.warns(match="default settings"):
        times = choice.kernel_times({"layer": one_product("int")[0]}, {"layer": 64})
    assert kernels.Kernel("int8 2:4") in times["layer"]


def test_a_gain_within_the_noise_leaves_a_layer_in_16_bits():
    wide, narrow = kernels.Kernel("bf16"), kernels.Kernel("int8")
    assert choice.fastest({wide: 1.05, narrow: 1}) == wide and choice.fastest({wide: 1.2, narrow: 1}) == narrow


def test_a_model_of_buffers_alone_has_their_device():
    layer = nn.BatchNorm1d(4, affine=False, device="meta").eval()
    assert device_of(layer).type == "meta" and placed(layer, torch.zeros(2, 4)).args[0].is_meta


def test_times_are_of_replays_from_a_cuda_graph(monkeypatch):
    monkeypatch.setattr(device, "event_ms", wall_ms)
    monkeypatch.setattr(device, "working_bytes", lambda call: 7)
    calls = []
    with recorded_graphs() as graphs:
        timings = device.timed([lambda: calls.append(0), lambda: calls.append(1)], 0)
    assert len(calls) == 10 and [graph.replays for graph in graphs] == [16, 16]
    assert [timing.peak_bytes for timing in timings] == [7, 7]


def test_a_file_whose_sizes_depend_on_its_input_is_not_put_in_a_graph(tmp_path):
    class Selecting(nn.Linear):
        def forward(self, x):
            return super().forward(x) + x[x > 0].sum()

    x, options = torch.randn(4, 8), ExportOptions(batch_size=16)
    assert CUDA.write_graph(Graph(nn.Sequential(nn.Linear(8, 8)), x, options), tmp_path / "a.pt2").graph_shapes == [
        [16, 8]
    ]
    assert CUDA.write_graph(Graph(nn.Sequential(Selecting(8, 8)), x, options), tmp_path / "b.pt2").graph_shapes is None


@pytest.mark.parametrize(
    ("capability", "format", "usable"),
    [((7, 5), "int", False), ((8, 0), "int", True), ((8, 6), "fp8", False), ((9, 0), "fp8", True)],
)
def test_a_gpu_that_is_too_old_is_named(monkeypatch, capability, format, usable):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert device.why_no_gpu(format) is None if usable else "compute capability" in backend("cuda", format).limitation()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("quant.format=fp8", "needs target=cuda"),
        ("target=cuda quant.format=fp8 quant.weight_bits=4", "has 8 bits"),
        ("target=cuda quant.group_size=32", "cannot run"),
        ("target=cuda quant.size_budget=0.1", "whole bytes"),
    ],
)
def test_what_the_kernels_cannot_run_is_refused(words, cause):
    with pytest.raises(paring.ParingError, match=cause):
        config_of("quant=ptq", *words.split())


@pytest.fixture
def job(tiny):
    own = [word for word in tiny if not word.startswith(("weights", "optim", "model._target_"))]
    return [*own, "model._target_=networks.Mixed", "baseline.epochs=6", "target=cuda"]


@pytest.mark.long
def test_a_run_in_fp8_says_what_it_cannot_time_resumes_exactly_and_is_scored_on_its_file(tmp_path, job, images, capsys):
    words = [*job, "prune=asp", "quant=qat", "quant.format=fp8"]
    summary = train(tmp_path / "whole", *words)
    out = capsys.readouterr().out
    assert out.index("no CUDA GPU") < out.index("Data:") and "Kernel fp8, for 10 of 10" in out and "Latency" not in out
    assert summary["file"]["name"] == "model.pt2" and "latency_ms" not in summary["exported"]
    assert summary["exported"]["score"] > 0.9 and {row["weight_bits"] for row in summary["layers"]} == {8, 32}
    assert main(["eval", str(tmp_path / "whole"), f"data.root={images}"]) == 0
    assert f"{summary['exported']['score']:.2%}" in capsys.readouterr().out
    assert_resumes(tmp_path, words, 9, capsys)
    with stand_in(lambda operator, _: 1 if operator == "_cslt_sparse_mm" else 2):
        assert main(["export", str(tmp_path / "whole"), "model._target_=networks.Mixed"]) == 0
    assert " 2:4, for 10 of 10" in (out := capsys.readouterr().out) and "2:4 kernels make the file" in out, out


@pytest.mark.long
def test_a_run_with_a_gpu_reports_its_speed_and_says_how_to_get_it(tmp_path, job, images, capsys, monkeypatch):
    compiled = []
    with (
        stand_in(lambda operator, _: {"_cslt_sparse_mm": 1, "_int_mm": 2}.get(operator, 4)),
        monkeypatch.context() as patch,
    ):
        patch.setattr(device, "compiled", lambda module: compiled.append(module) or module)
        summary = train(tmp_path, *job, "prune=asp", "quant=ptq", "trainer.max_epochs=0", f"cache_dir={tmp_path / 'c'}")
    dense, exported = summary["dense"], summary["exported"]
    assert exported["samples_per_second"] == 1000 * 16 / exported["latency_ms"] > 2 * dense["samples_per_second"]
    assert exported["peak_bytes"] > 0 and exported["sparsity_speedup"] == 2
    assert "Timed, ms" in (tmp_path / "report.html").read_text()
    assert len(compiled) == 2  # the dense file and the one that ships

    out = capsys.readouterr().out
    assert "Choosing kernels" in out and "Compiling" in out
    printed = textwrap.dedent(out[out.index("  model = torch.compile") : out.index("To hand it over")])
    assert textwrap.indent(printed, "    ") in (tmp_path / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", lambda module, dynamic: module)
    with stand_in(lambda *_: 1), recorded_graphs() as graphs, torch.no_grad():
        exec(printed.replace("'cuda'", "'cpu'"), names := {"torch": torch})
        names["x"].copy_(batch := torch.randn(16, *summary["file"]["inputs"]["input"][1:]))
        names["graph"].replay()
        assert names["y"].equal(names["model"](batch))

        script, answers = (tmp_path / "predict.py").read_text(), []
        monkeypatch.setattr(sys, "argv", ["predict.py", "--json", str(images / "test")])
        for text in (script, script.replace('device != "cpu"', "True")):
            exec(text, {"__name__": "__main__", "__file__": str(tmp_path / "predict.py")})
            answers.append([json.loads(line) for line in capsys.readouterr().out.splitlines()])
    assert answers[0] == answers[1] and [graph.replays for graph in graphs] == [2, 90 // 16]
    right = [Path(answer["input"]).parent.name == answer["label"] for answer in answers[0]]
    assert len(right) == 90 and sum(right) / 90 == pytest.approx(exported["score"], abs=0.02)


@pytest.mark.parametrize(("family", "format"), [("llama", "fp8"), ("gpt2", "int")])
@pytest.mark.long
def test_a_language_model_takes_the_target(tmp_path, family, format):
    for name, count in (("train", 1200), ("test", 130)):
        (tmp_path / name).write_text(prose(count, count))
    words = f"model=hf model.name={save_language_model(tmp_path / 'dense', family)} data=text logger=none target=cuda"
    words += f" data.train={tmp_path / 'train'} data.test={tmp_path / 'test'} data.val_windows=2 calibration.samples=16"
    summary = train(tmp_path / "run", *words.split(), "quant=ptq", f"quant.format={format}")
    assert summary["exported"]["score"] == pytest.approx(summary["dense"]["score"], rel=0.05)
    assert summary["exported"]["integer_layers"] == (14 if family == "llama" else 8)
    assert torch.export.load(tmp_path / "run/model.pt2").module()(torch.ones(3, 7, dtype=torch.long)).shape[:2] == (
        3,
        7,
    )


def test_a_search_for_speed_needs_the_gpu(tmp_path, job, capsys):
    assert main(["search", *job, f"hydra.run.dir={tmp_path}"]) == 1 and "no CUDA GPU" in capsys.readouterr().err


@pytest.mark.long
def test_a_search_for_size_does_not(tmp_path, job):
    assert (
        main(["search", *job, "search.goal=size", "search.trials=1", "search.max_drop=5", f"hydra.run.dir={tmp_path}"])
        == 0
    )
    assert read_json(tmp_path / "search.json")["trials"][0]["file"] == "model.pt2"


@pytest.mark.slow
@pytest.mark.parametrize("format", TYPES)
def test_the_file_compiles_to_one_graph(tmp_path, format):
    model, x = compressed(format)
    CUDA.write_graph(Graph(model, x, ExportOptions()), tmp_path / "model.pt2")
    with torch.no_grad():
        assert off(torch.compile(torch.export.load(tmp_path / "model.pt2").module(), fullgraph=True)(x), model(x)) < 0.1


@pytest.mark.long
@pytest.mark.parametrize(
    ("window", "takes_padding", "loses_mask"), [(None, False, True), (24, False, False), (None, True, False)]
)
def test_only_a_mask_that_is_causal_at_every_length_gives_way_to_the_causal_kernel(
    tmp_path, window, takes_padding, loses_mask
):
    from transformers import MistralConfig, MistralModel

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = MistralConfig(vocab_size=32, num_hidden_layers=1, sliding_window=window, use_cache=False, **sizes)

    class Blocks(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = MistralModel(config)

        def forward(self, tokens):
            return self.inner(tokens, attention_mask=tokens > 0 if takes_padding else None).last_hidden_state

    model, tokens = Blocks().eval(), torch.randint(1, 32, (2, 8))
    options = ExportOptions(dynamic_axes={"0": {1: "length"}})
    backend("cuda").write_graph(Graph(model, tokens, options), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    (attention,) = [node for node in program.graph.nodes if "scaled_dot_product" in str(node.target)]
    assert (attention.args[3] is None) == loses_mask
    longer = torch.randint(1, 32, (3, 50))
    assert off(program.module()(longer), model(longer)) < 0.03
