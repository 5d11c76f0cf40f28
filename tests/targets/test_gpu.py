"""These skip without a CUDA GPU."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from compiling import MOVING_MASKS, assert_compiled_follows_eager
from language import prose, save_language_model
from networks import settled
from running import assert_resumes, config_of, fullest_group, onnx_weights, train
from structures import CUTTABLE, STRUCTURES
from torch import nn
from torch._dynamo.utils import counters

import paring
from paring.data.batches import WHOLE
from paring.layers.compressed import compressed_layers
from paring.reports.terminal import Bars
from paring.targets.cuda.deployable import Deployment
from paring.targets.cuda.device import compiled, why_no_gpu
from paring.targets.cuda.kernels import KernelLinear
from paring.targets.cuda.standalone import cuda_graph
from paring.tasks.choice import load_data

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize(
    "methods", ["prune=asp quant=qat ema=ema", "prune=obs quant=ptq distill=kd", "prune=srste quant=lsq"]
)
def test_training_in_mixed_precision(tmp_path, tiny, methods, precision):
    summary = train(tmp_path, *tiny, *methods.split(), "trainer.accelerator=gpu", f"trainer.precision={precision}")
    assert summary["exported"]["accuracy"] > 0.9 and summary["exported"]["agreement"] > 0.98
    assert [fullest_group(weight) for weight in onnx_weights(tmp_path / "model.onnx")[1:]] == [2] * 4


OTHER_METHODS = [
    "resize=input resize.scale=0.75 prune=magnitude bn=reestimate",
    "shrink=channels shrink.round_to=4 prune=gradual quant=qat fold=exact",
    "prune=sensitive quant=qat fold=fast",
    "prune=channel prune.round_to=4",
    "prune=custom prune._target_=ideas.stripes",
    "quant=custom quant._target_=ideas.even_levels",
]


@pytest.mark.parametrize("methods", OTHER_METHODS)
def test_every_other_method_runs_and_resumes_exactly(tmp_path, tiny, methods, capsys):
    words = [*tiny, *methods.split(), "trainer.accelerator=gpu", "trainer.deterministic=warn", "trainer.max_epochs=2"]
    assert train(tmp_path / "whole", *words)["exported"]["agreement"] > 0.95
    assert_resumes(tmp_path, words, 9, capsys)


@pytest.mark.parametrize("methods", ["prune=asp quant=qat", f"{MOVING_MASKS} fold=fast distill=kd"])
def test_a_step_that_is_replayed_from_a_cuda_graph_follows_the_eager_one(tmp_path, tiny, methods):
    counters.clear()
    assert_compiled_follows_eager(tmp_path, [*tiny, *methods.split(), "trainer.accelerator=gpu"], tolerance=0.1)
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("memory_mb", [0, 2048])
def test_batches_on_the_gpu_are_those_on_the_cpu(tiny, memory_mb):
    data = load_data(config_of(*tiny, "data.flip=true", f"data.memory_mb={memory_mb}"), Bars(enabled=False))
    fed = list(data.training_on(torch.device("cuda"), 0, 1, 0, WHOLE))
    data.stop_feeding()
    assert all(x.is_cuda and y.is_cuda for x, y in fed)
    torch.testing.assert_close(fed, list(data.training(0, 1)), check_device=False, check_stride=False)


def needs_kernels(format):
    if cause := why_no_gpu(format):
        pytest.skip(cause)


@pytest.mark.parametrize("format", ["int", "fp8"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 40, 10), (197, 768, 3072)])
def test_every_kernel_gives_what_plain_operators_give(format, rows, inputs, outputs):
    needs_kernels(format)
    model, x = nn.Sequential(nn.Linear(inputs, outputs)).cuda().eval(), torch.randn(rows, inputs).cuda().bfloat16()
    paring.prune_nm(model)
    paring.quantize(model, runtime="cuda", format=format, example_input=x.float())
    paring.calibrate(model, [x.float()])
    (product,) = Deployment(model, x.float(), x.float(), x.device).products.values()
    assert len(product.kernels()) == 4
    for kernel in product.kernels():
        if kernel.sparse:
            kernel = replace(kernel, algorithm=KernelLinear(product, kernel).fastest_algorithm(x))
        layer, expected = KernelLinear(product, kernel), product.plain(x, kernel)
        torch.compiler.reset()
        for result in (layer(x), cuda_graph(partial(compiled(layer), x))()):
            assert (result - expected).norm() < 0.02 * expected.norm(), kernel
        assert layer.nonzeros().equal(product.weight.cpu() != 0)


@pytest.mark.parametrize("format", ["int", "fp8"])
def test_the_cuda_target_is_scored_and_timed_on_the_gpu(tmp_path, tiny, images, format):
    needs_kernels(format)
    own = [word for word in tiny if not word.startswith(("weights", "optim", "model._target_"))]
    words = ["model._target_=networks.Mixed", "target=cuda", "prune=asp", "quant=qat", f"quant.format={format}"]
    summary = train(tmp_path, *own, *words)
    assert summary["file"]["measured_in"] == "PyTorch on a GPU" and summary["exported"]["score"] > 0.9
    assert summary["exported"]["peak_bytes"] > 0 and all(len(row["ms"]) == 4 for row in summary["kernels"])
    done = subprocess.run([sys.executable, tmp_path / "predict.py", "--json", images / "test"], capture_output=True)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert sum(Path(answer["input"]).parent.name == answer["label"] for answer in answers) > 80, done.stderr


def test_pruned_linear_layers_run_as_semi_structured_tensors(record_property):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("2:4 kernels need an Ampere GPU or later")
    from torch.utils.benchmark import Timer

    model = nn.Sequential(nn.Linear(4096, 4096)).cuda()
    paring.prune_nm(model)
    dense, x = model[0].deployed().weight.detach().half().contiguous(), torch.randn(2048, 4096).cuda().half()
    sparse = torch.sparse.to_sparse_semi_structured(dense)
    torch.testing.assert_close(nn.functional.linear(x, sparse), nn.functional.linear(x, dense), rtol=1e-2, atol=1e-2)
    times = [
        Timer("linear(x, w)", globals={"linear": nn.functional.linear, "x": x, "w": w}).timeit(50).median
        for w in (dense, sparse)
    ]
    record_property("speed-up over dense", times[0] / times[1])  # reported, never asserted


@pytest.mark.filterwarnings("ignore::paring.ParingWarning")
@pytest.mark.parametrize("name", STRUCTURES)
def test_a_structure_is_cut_pruned_quantized_and_trained(name):
    model, x = settled(STRUCTURES[name]()).cuda(), torch.randn(32, 3, 8, 8).cuda()
    if name in CUTTABLE:
        paring.prune_channels(model, x, macs=0.7, round_to=4, score="obs", refit_on=[x])
    paring.prune_nm(model, example_input=x)
    paring.fold_bn(model, example_input=x)
    paring.quantize(model, example_input=x)
    paring.calibrate(model, [x])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        model.train()(x).square().mean().backward()
        optimizer.step()
    assert all(layer.parameter.grad.any() for layer in compressed_layers(model).values())
    assert all(row["pattern"] == "2:4" for row in paring.describe_layers(model.eval()) if row["shape"][1] >= 4)


def test_a_language_model_is_compressed_on_the_gpu_as_on_the_cpu(tmp_path):
    for name, count in (("train", 2000), ("test", 200)):
        (tmp_path / name).write_text(prose(count, count))
    words = f"model=hf model.name={save_language_model(tmp_path / 'dense')} data=text data.train={tmp_path / 'train'}"
    words += f" data.test={tmp_path / 'test'} prune=obs quant=ptq quant.weight_bits=4 logger=none"
    cpu, gpu = (train(tmp_path / on, *words.split(), f"trainer.accelerator={on}") for on in ("cpu", "gpu"))
    assert gpu["dense"]["score"] == pytest.approx(cpu["dense"]["score"], rel=1e-4)
    assert gpu["exported"]["divergence"] == pytest.approx(cpu["exported"]["divergence"], rel=0.5)
