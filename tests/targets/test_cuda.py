"""`target=cuda` without a GPU: the number formats, the file, and the choice of kernels on a stand-in."""

import subprocess
import sys
import zipfile

import pytest
import torch
from language import prose, save_language_model
from networks import Mixed
from running import assert_resumes, config_of, read_json, train
from tensor_cores import Recorded, stand_in
from torch import nn

import paring
from paring.cli.main import main
from paring.targets.choice import TARGETS
from paring.targets.cuda import device, kernels
from paring.targets.target import ExportOptions

pytestmark = pytest.mark.filterwarnings("ignore::paring.ParingWarning")
CUDA = TARGETS["cuda"]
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
@pytest.mark.processes
def test_the_file_holds_narrow_weights_and_needs_torch_alone(tmp_path, format):
    (model, x), path = compressed(format), tmp_path / "model.pt2"
    written = CUDA.write(model, x, path, ExportOptions(samples=[x]))
    assert "target=tensorrt" in next(n["reason"] for n in paring.skipped_layers(model) if n["method"] == "quant")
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
@pytest.mark.processes
def test_each_layer_gets_the_kernel_that_is_fastest_for_it(tmp_path, format, name):
    def cost(operator, weights):
        """Narrow and sparse kernels pay for large layers only."""
        return {"_cslt_sparse_mm": 2000 + 0.1 * weights, "addmm": weights, "mm": weights}.get(
            operator, 900 + weights / 2
        )

    (model, x), path = compressed(format), tmp_path / "model.pt2"
    with stand_in(cost):
        written = CUDA.write(model, x, path, ExportOptions(samples=[x], batch_size=4))
        assert off(CUDA.open(path)(x), model(x)) < 0.1
    chosen = {row["name"]: row["kernel"] for row in written.kernels}
    assert chosen["head"] == "bf16" and chosen["block.linear1"].endswith("2:4") and written.figures["pattern_holds"]
    assert all(row["ms"].keys() == {"bf16", "bf16 2:4", name, f"{name} 2:4"} for row in written.kernels)
    assert written.figures["sparsity_speedup"] > 1
    with pytest.raises(paring.ParingError, match="chosen on a GPU"):
        CUDA.open(path)


@pytest.mark.processes
def test_a_kernel_that_gives_other_results_is_left_out(tmp_path, monkeypatch):
    (model, x), original = compressed("int"), kernels.KernelLinear.multiplied
    monkeypatch.setattr(
        kernels.KernelLinear, "multiplied", lambda m, rows: original(m, rows) * (1 + 0.1 * ("2:4" in m.kernel))
    )
    with stand_in(lambda op, _: {"_cslt_sparse_mm": 1, "_int_mm": 2}.get(op, 3)), pytest.warns(match="from the plain"):
        written = CUDA.write(model, x, tmp_path / "model.pt2", ExportOptions())
    assert {row["kernel"] for row in written.kernels} == {"int8"} and written.figures["sparsity_speedup"] == 1


@pytest.mark.processes
def test_the_file_is_in_16_bits_if_the_whole_model_is_faster_so(tmp_path, monkeypatch):
    model, x = compressed("int")
    alone = {"bf16": 2.0, "int8": 1.0}
    monkeypatch.setattr(
        "paring.targets.cuda.target.kernel_times", lambda products, rows: dict.fromkeys(products, alone)
    )
    with stand_in(lambda operator, _: 2 if operator == "_int_mm" else 1):
        assert {row["kernel"] for row in CUDA.write(model, x, tmp_path / "model.pt2", ExportOptions()).kernels} == {
            "bf16"
        }


@pytest.mark.parametrize(
    ("capability", "format", "usable"),
    [((7, 5), "int", False), ((8, 0), "int", True), ((8, 6), "fp8", False), ((9, 0), "fp8", True)],
)
def test_a_gpu_that_is_too_old_is_named(monkeypatch, capability, format, usable):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert device.why_no_gpu(format) is None if usable else "compute capability" in CUDA.for_format(format).shortfall()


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


@pytest.mark.processes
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


@pytest.mark.processes
def test_a_run_with_a_gpu_reports_speed_throughput_and_memory(tmp_path, job, capsys):
    with stand_in(lambda operator, _: {"_cslt_sparse_mm": 1, "_int_mm": 2}.get(operator, 4)):
        summary = train(tmp_path, *job, "prune=asp", "quant=ptq", "trainer.max_epochs=0", f"cache_dir={tmp_path / 'c'}")
    dense, exported = summary["dense"], summary["exported"]
    assert exported["samples_per_second"] == 1000 * 16 / exported["latency_ms"] > 2 * dense["samples_per_second"]
    assert exported["peak_bytes"] > 0 and exported["sparsity_speedup"] == 2
    assert "torch.compile(torch.export.load('model.pt2').module())(x)" in capsys.readouterr().out
    assert "Timed, ms" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("family", "format"), [("llama", "fp8"), ("gpt2", "int")])
@pytest.mark.processes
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


@pytest.mark.processes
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
    CUDA.write(model, x, tmp_path / "model.pt2", ExportOptions())
    with torch.no_grad():
        assert off(torch.compile(torch.export.load(tmp_path / "model.pt2").module(), fullgraph=True)(x), model(x)) < 0.1
