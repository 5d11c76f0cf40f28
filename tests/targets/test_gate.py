"""No file is written unless it computes what the user's model does."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from networks import Residual, settled
from running import backend
from torch import nn

import paring
from paring.targets.onnx import onnx_file
from paring.targets.onnx.float_operators import fewest_needed
from paring.targets.onnx.runtime import Session, runtime_operators

pytestmark = pytest.mark.filterwarnings("ignore::paring.ParingWarning")


def off(actual, expected):
    return float((actual - expected.detach()).norm() / expected.detach().norm())


def int8(model, x, path, **options):
    """The float model's output, and the file's."""
    expected = model.eval()(x)
    paring.quantize(model, weight_bits=7, **options)
    paring.calibrate(model, [x])
    paring.export_onnx(model, x, path)
    return expected, Session(path)(x)


class Writing(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.first, self.second, self.last = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))
        self.write = write

    def forward(self, x):
        skip = self.first(x)
        y = self.second(skip.relu())
        self.write(y, skip)
        return self.last(F.max_pool2d(y, 2))


WRITES = {
    "add_": lambda y, skip: y.add_(skip),
    "mul_": lambda y, skip: y.mul_(5),
    "out": lambda y, skip: torch.add(y, skip, out=y),
    "relu": lambda y, skip: F.leaky_relu(y, 3.0, inplace=True),
    "a slice": lambda y, skip: y[:, :4].add_(skip[:, :4]),
    "a view": lambda y, skip: y.flatten(1).mul_(5),
}


@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
@pytest.mark.long
def test_a_write_in_place_reaches_the_file(tmp_path, write):
    expected, actual = int8(Writing(WRITES[write]), torch.randn(8, 8, 8, 8), tmp_path / "model.onnx")
    assert off(actual, expected) < 0.05


def pooling():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2, 2, ceil_mode=True), nn.Conv2d(8, 8, 1)
    )


@pytest.mark.parametrize("known", [True, False])
def test_an_integer_operator_that_is_wrong_stays_float_and_no_other(tmp_path, monkeypatch, known):
    if not known:
        monkeypatch.setattr(onnx_file, "known_to_be_wrong", lambda graph: [])
    expected, actual = int8(pooling(), torch.randn(8, 3, 15, 15), path := tmp_path / "model.onnx")
    operators = runtime_operators(path)
    assert off(actual, expected) < 0.03 and operators["QLinearConv"] == 2 and not operators["QLinearAveragePool"]


def test_halving_finds_every_culprit():
    assert fewest_needed(list("abcdefg"), lambda chosen: {"b", "f"} <= set(chosen)) == ["b", "f"]
    assert fewest_needed(list("abc"), lambda chosen: False) is None


class BySize(nn.Module):
    def __init__(self, condition):
        super().__init__()
        self.conv, self.condition = nn.Conv2d(3, 4, 1), condition

    def forward(self, x):
        return self.conv(x if self.condition(*x.shape[2:]) else 2 * x).mean((2, 3))


@pytest.mark.parametrize(
    "condition",
    [
        lambda h, w: w > 16,
        lambda h, w: h < 300,
        lambda h, w: h * w < 20_000,
        lambda h, w: w % 8 == 0,
        lambda h, w: h < 200 or w < 200,
        lambda h, w: h != 224,
        lambda h, w: int(h) < 200,
    ],
)
def test_a_branch_on_a_dynamic_size_is_refused(tmp_path, condition):
    x, path = torch.randn(2, 3, 32, 32), tmp_path / "model.onnx"
    with pytest.raises(paring.ParingError, match="cannot be made dynamic: at a size of"):
        paring.export_onnx(BySize(condition), x, path, dynamic_axes={"input": [2, 3]})
    assert not path.exists()


def test_axes_that_must_be_of_one_size_are_called_that(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x, mask):
            return (self.layer(x) * mask[..., None]).sum(1)

    inputs, path = (torch.randn(2, 46, 4), torch.ones(2, 46)), tmp_path / "model.onnx"
    with pytest.raises(paring.ParingError, match="Give them one name"):
        paring.export_onnx(Net(), inputs, path, dynamic_axes={"x": [1], "mask": [1]})
    paring.export_onnx(Net(), inputs, path, dynamic_axes={"x": {1: "length"}, "mask": {1: "length"}})
    assert Session(path)(torch.randn(1, 5, 4), torch.ones(1, 5)).shape == (1, 4)


class Boxes(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 2, 1)
        self.register_buffer("cells", torch.stack(torch.meshgrid([torch.arange(40.0)] * 2, indexing="ij")))

    def forward(self, x):
        return (self.head(self.body(x).relu()) + self.cells[None].to(x.dtype)) * 32


@pytest.mark.parametrize("placement", ["tensors", "auto"])
def test_offsets_keep_their_precision_beside_a_grid_of_positions(tmp_path, placement):
    expected, actual = int8(Boxes(), torch.randn(4, 3, 40, 40), tmp_path / "model.onnx", placement=placement)
    assert (actual - expected).abs().max() < 1  # pixel; the sum's own grid has steps of 5


class Experts(nn.Module):
    def __init__(self, route="any"):
        super().__init__()
        self.first, self.last, self.route = nn.Linear(8, 32), nn.Linear(32, 4), route
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, n), nn.ReLU(), nn.Linear(n, 32)) for n in (40, 48))

    def forward(self, x):
        hidden, chosen = self.first(x).relu(), (x[:, 0] > 0).long()
        if self.route == "item":
            return self.last(self.experts[chosen[0].item()](hidden))
        mixed = torch.zeros_like(hidden)
        for index, expert in enumerate(self.experts):
            rows = (chosen == index).nonzero()[:, 0]
            if (chosen == index).any() if self.route == "any" else len(rows):
                mixed = mixed.index_add(0, rows, expert(hidden[rows]))
        return self.last(mixed)


@pytest.mark.parametrize("route", ["any", "len", "item"])
def test_a_choice_among_experts_is_not_exported_as_one_path(tmp_path, route):
    with pytest.raises(paring.ParingError, match="depends on its input's values"):
        paring.export_onnx(Experts(route), torch.rand(4, 8), tmp_path / "model.onnx")


def test_an_expert_that_did_not_run_holds_its_neighbours_channels():
    model, example, others = Experts("item").eval(), torch.rand(4, 8), -torch.rand(4, 8)
    expected = model(others)
    assert paring.permute_channels(model, example) == ["experts.1.0"]
    torch.testing.assert_close(model(others), expected)
    paring.prune_channels(model, example, sparsity=0.25, round_to=4)
    assert model.experts[1][0].out_features == 36
    torch.testing.assert_close(model(others), expected)


def test_a_condition_that_only_guards_an_error_is_no_branch(tmp_path):
    class Guarded(nn.Sequential):
        def forward(self, x):
            if not x.isfinite().all():
                raise ValueError("not finite")
            return super().forward(x)

    model, x = Guarded(nn.Linear(4, 2)), torch.randn(3, 4)
    paring.export_onnx(model, x, tmp_path / "model.onnx")
    torch.testing.assert_close(Session(tmp_path / "model.onnx")(x), model(x))


def test_minmax_calibration_does_not_depend_on_the_order_of_the_batches():
    batches, outputs = [torch.randn(8, 3, 8, 8) * 0.7**index for index in range(20)], []
    for order in (batches, batches[::-1]):
        torch.manual_seed(0)
        expected = (model := settled(Residual()).eval())(batches[0])
        paring.quantize(model)
        paring.calibrate(model, order, method="minmax")
        outputs.append(model(batches[0]))
    assert outputs[0].equal(outputs[1]) and off(outputs[0], expected) < 0.05


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_blocks_hooks_go_on_being_called(tmp_path, when):
    model, x, seen = settled(Residual()).eval(), torch.randn(8, 3, 8, 8), []

    def add_hooks():
        model.block.register_forward_pre_hook(lambda block, args: seen.append(args[0].shape))
        return model.block.register_forward_hook(lambda block, args, y: seen.append(float(y.detach().mean())))

    if when == "before":
        add_hooks()
    paring.fold_bn(model)
    paring.quantize(model, example_input=x)
    paring.calibrate(model, [x])
    if when == "after":
        add_hooks()
    seen.clear()
    plain = model(x)
    assert [type(entry) for entry in seen] == [torch.Size, float]
    with model.block.register_forward_hook(lambda block, args, y: 0 * y):
        assert off(model(x), plain) > 0.1
    assert model(x).equal(plain)


def test_norms_that_were_not_folded_still_leave_every_conv_on_integers(tmp_path):
    model, x = settled(Residual()), torch.randn(16, 3, 8, 8)
    expected, actual = int8(model, x, path := tmp_path / "model.onnx")
    assert Session(path).count_layers()["float_layers"] == 0 and not runtime_operators(path)["BatchNormalization"]
    assert off(actual, model(x)) < 0.02 and off(actual, expected) < 0.1


@pytest.mark.parametrize("fault", ["a weight", "a small output", "the pattern"])
def test_a_fault_in_making_the_deployable_copy_leaves_no_file(tmp_path, monkeypatch, fault):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.large, self.small = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return 1e4 * self.large(x), self.small(x)

    original, model = onnx_file.deployable, Two()
    paring.prune_nm(model)

    def faulty(*args):
        stored = (copy := original(*args)).large.stored.weight
        if fault == "the pattern":
            stored += 1e-7
        else:
            (stored if fault == "a weight" else copy.small.stored.weight).mul_(1.02)
        return copy

    monkeypatch.setattr(onnx_file, "deployable", faulty)
    with pytest.raises(paring.ParingError, match="no file to ship"):
        paring.export_onnx(model, torch.randn(4, 8), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_real_samples_show_what_the_example_does_not(tmp_path, monkeypatch):
    original, path = onnx_file.deployable, tmp_path / "model.onnx"
    monkeypatch.setattr(onnx_file, "deployable", lambda *args: nn.Sequential(nn.Hardtanh(-5, 5), original(*args)))
    paring.export_onnx(model := nn.Sequential(nn.Linear(4, 4)), torch.rand(2, 4), path)
    with pytest.raises(paring.ParingError, match="on real samples"):
        paring.export_onnx(model, torch.rand(2, 4), path, samples=[10 * torch.rand(8, 4)])


@pytest.mark.parametrize("runtime", ["tensorrt", "cpu"])
@pytest.mark.long
def test_cross_attention_has_integers_of_its_own_for_each_projection(tmp_path, runtime):
    class Cross(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

        def forward(self, x, memory):
            return self.attention(x, memory, memory, need_weights=False)[0]

    model, inputs = Cross().eval(), (torch.randn(4, 5, 16), torch.randn(4, 7, 16))
    paring.prune_nm(model, example_input=inputs)
    paring.quantize(model, example_input=inputs, runtime=runtime, weight_bits=7)
    paring.calibrate(model, [inputs])
    paring.export_onnx(model, inputs, path := tmp_path / "model.onnx")
    assert off(backend(runtime).open_graph(path)(*inputs), model(*inputs)) < 0.02
    stored = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]
    assert [array.dtype for array in stored if array.shape == (16, 16)] == [np.int8] * 4


def test_a_forward_that_works_in_chunks_gets_no_dynamic_batch(tmp_path):
    class Chunked(nn.Linear):
        def forward(self, x):
            return torch.cat([F.linear(x[start : start + 8], self.weight) for start in range(0, len(x), 8)])

    paring.export_onnx(nn.Sequential(Chunked(4, 4), nn.Linear(4, 2)), torch.randn(2, 4), tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2


def test_a_branch_on_the_number_of_selected_values_is_refused(tmp_path):
    class Rescaling(nn.Sequential):
        def forward(self, x):
            return self[0](x / 255 if x[x > 10].numel() else x)

    with pytest.raises(paring.ParingError, match="depends on its input's values"):
        paring.export_onnx(Rescaling(nn.Linear(4, 2)), torch.rand(2, 4), tmp_path / "model.onnx")


@pytest.mark.parametrize("other", ["skip", "matrix", "norm"])
def test_a_permutation_keeps_the_other_side_of_a_condition(other):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.last = nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 4)
            self.matrix, self.norm = nn.Parameter(torch.randn(32, 32)), nn.LayerNorm(32)
            nn.init.normal_(self.norm.weight)

        def forward(self, x):
            hidden = self.first(x).relu()
            if other == "norm":
                return self.last(self.second(self.norm(hidden) if x.min().item() < 0 else hidden).relu())
            if x.min() < 0:
                return self.last(self.second(hidden).relu() + hidden if other == "skip" else hidden @ self.matrix)
            return self.last(self.second(hidden).relu())

    model, others = Net().eval(), -torch.rand(4, 8)
    if other != "norm":
        del model.norm
    expected = model(others)
    paring.permute_channels(model, torch.rand(4, 8))
    torch.testing.assert_close(model(others), expected)


@pytest.mark.parametrize("early", [True, False])
def test_a_hook_on_a_relu_is_still_called(tmp_path, early):
    model, x = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 1)).eval(), torch.randn(16, 3, 10, 10)
    hook = model[1].register_forward_hook(quarter := lambda module, args, y: y / 4)
    expected = model(x)
    if not early:
        hook.remove()
    paring.quantize(model, example_input=x)
    paring.calibrate(model, [x])
    if not early:
        model[1].register_forward_hook(quarter)
    paring.export_onnx(model, x, tmp_path / "model.onnx")
    assert off(model(x), expected) < 0.03 and off(Session(tmp_path / "model.onnx")(x), expected) < 0.03
