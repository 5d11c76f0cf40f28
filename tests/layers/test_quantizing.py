import copy
import pickle
import random

import numpy as np
import pytest
import torch
from networks import Residual, Shared, Untraceable, settled
from torch import nn

import paring
from paring.layers.compressed import compressed_layers
from paring.targets.onnx.runtime import Session


@pytest.fixture
def x():
    return torch.randn(8, 3, 8, 8)


def compressed(x, make=Residual, **options):
    model = settled(make())
    paring.prune_nm(model, example_input=x)
    paring.fold_bn(model)
    paring.quantize(model, example_input=x, **options)
    paring.calibrate(model, [x])
    return model


def test_each_layer_sees_inputs_and_weights_of_its_own_width(x):
    model = compressed(
        x, weight_bits=3, activation_bits=2, overrides={"@first": {"weight_bits": 8, "activation_bits": 8}}
    )
    seen = {}
    for name, layer in compressed_layers(model).items():

        def operate(inputs, weight, bias, name=name, original=layer.operate):
            seen[name] = len(inputs.unique()), max(len(row.unique()) for row in weight)
            return original(inputs, weight, bias)

        layer.operate = operate
    model(x)
    inputs, weights = seen.pop("stem.0")
    assert 100 < inputs <= 256 and 7 < weights <= 255
    assert len(seen) == 4 and all(inputs <= 4 and weights <= 7 for inputs, weights in seen.values())


def test_a_tensor_has_one_quantizer_for_all_its_consumers(x):
    model = compressed(x)
    assert model.block.conv1.input_quantizer is model.block.downsample[0].input_quantizer
    assert not model.block.conv1.input_quantizer.signed and model.stem[0].input_quantizer.signed


def test_tracing_does_not_fix_the_mode_and_evaluation_moves_no_observer(x):
    model = compressed(x)
    before = copy.deepcopy(model.state_dict())
    assert model(3 * x).equal(model(3 * x))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for child in model.children():  # the root alone trains, and its dropout with it
        child.eval()
    model.training = True
    assert not model(x).equal(model(x))


def test_an_untraceable_model_gets_input_quantizers_and_says_so(x):
    with pytest.warns(paring.ParingWarning, match="cannot be traced"):
        model = compressed(x, Untraceable)
    assert all(layer.input_quantizer.calibrated for layer in compressed_layers(model).values())


def test_layer_types_and_exclusions(x):
    model = compressed(x, quantizable_layer_type=[nn.Conv2d], exclude=["stem.*"])
    assert [row["weight_bits"] for row in paring.describe_layers(model)] == [32, 8, 8, 8, 32]


@pytest.mark.parametrize(
    "options",
    [{"activation_quantize_type": "channel_wise_abs_max"}, {"weight_bits": 1}, {"quantizable_layer_type": ["Conv"]},
     {"overrides": {"fc": {"bits": 4}}}, {"overrides": {"nothing": {"weight_bits": 4}}}],
)  # fmt: skip
def test_bad_options_are_refused(options):
    with pytest.raises(paring.ParingError):
        paring.quantize(Residual(), **options)


def test_copies_are_equal_and_independent(x):
    model = compressed(x)
    expected = model(x)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(x).equal(expected)
        twin.train()(5 * x)
        twin.stem[1].weight.data.zero_()
        assert not twin.eval()(x).equal(expected) and model(x).equal(expected)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.long
def test_a_compressed_step_compiles_to_one_graph(x, frozen):
    model = compressed(x).train()
    paring.freeze_bn(model, frozen)
    twin = copy.deepcopy(model)
    for net in (model, torch.compile(twin, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(1)
        net(x).square().sum().backward()
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    torch.testing.assert_close(twin.stem[0].weight.grad, model.stem[0].weight.grad, rtol=1e-3, atol=1e-4)


def test_error_compensating_rounding_helps_and_keeps_the_pattern():
    batches = list(torch.randn(4, 32, 3, 8, 8) + 2 * torch.randn(4, 32, 3, 1, 1))
    model = settled(Residual())
    paring.prune_nm(model)
    expected = model(batches[0])
    paring.fold_bn(model)
    paring.quantize(model, weight_bits=3, weight_quantize_type="fixed", activation_quantize_type="fixed")
    paring.calibrate(model, batches[1:])
    nearest = (model(batches[0]) - expected).norm()
    paring.round_weights(model, batches[1:])
    assert (model(batches[0]) - expected).norm() < 0.7 * nearest
    assert paring.check_sparsity(model.block.conv2.weight)


def test_sync_blends_weights_and_statistics_once_and_copies_the_rest(x):
    source, target = compressed(x, Shared), compressed(2 * x, Shared)
    paring.freeze_bn(source)
    before = copy.deepcopy(target.state_dict())
    paring.sync_weights_to(source, target, decay=0.75)
    for name, tensor in source.state_dict().items():
        blended = name.endswith(("weight", "bias", "running_mean", "running_var"))
        torch.testing.assert_close(
            target.state_dict()[name], 0.75 * before[name] + 0.25 * tensor if blended else tensor
        )
    assert target.stem[1].frozen


@pytest.mark.parametrize(("make", "decay"), [(None, 0), (Shared, 0), (lambda: Residual(5), 0), (Residual, 1.5)])
def test_sync_refuses_itself_another_architecture_and_a_bad_decay(make, decay):
    source = Residual()
    with pytest.raises(paring.ParingError):
        paring.sync_weights_to(source, source if make is None else make(), decay)


def test_weights_move_as_arrays_that_are_checked(x):
    source, target = compressed(x), compressed(2 * x)
    arrays, before = paring.get_weights(source), target(x)
    for wrong in (arrays[:-1], [*arrays[:-1], np.zeros(7)]):
        with pytest.raises(paring.ParingError):
            paring.set_weights(target, wrong)
    assert target(x).equal(before)
    paring.set_weights(target, arrays)
    arrays[0][:] = 0
    assert target(x).equal(source(x)) and source.stem[0].weight.any()


class Habit(Residual):
    def __init__(self, habit="none"):
        super().__init__()
        self.habit, self.kept = habit, None

    def forward(self, x, gain=None):
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.habit != "no_grad"):
            y = super().forward(x)
        if self.habit == "attribute":
            self.kept = y
        if self.habit == "random" and self.training and random.random() < 0.5:
            y = -y
        return y if gain is None else y * gain


@pytest.mark.parametrize("habit", ["no_grad", "attribute", "random", "optional"])
def test_a_forward_that_a_graph_would_change_is_left_as_it_is(x, habit):
    model = Habit(habit)
    with pytest.warns(paring.ParingWarning, match="cannot be traced"):
        paring.quantize(model, example_input=(x, torch.ones(1)) if habit == "optional" else x)
    assert "forward" not in vars(model) and not isinstance(model.kept, torch.fx.Proxy)


def test_an_optional_argument_is_never_dropped(x):
    model = compressed(x, Habit)
    assert model(x=x, gain=None).equal(model(x))
    with pytest.raises(paring.ParingError, match="without gain"):
        model(x, gain=2)


class _Guarded(nn.Module):
    """Its own forward asks about its input's size, and that of its body only asserts."""

    def __init__(self):
        super().__init__()
        self.body = _Asserting()

    def forward(self, x):
        if x.shape[1] != 3:
            raise ValueError("three channels")
        return self.body(x)


class _Asserting(Residual):
    def forward(self, x):
        assert x.shape[2] % 2 == 0
        return super().forward(x)


def test_the_traceable_parts_of_a_model_get_the_grids_that_they_would_get_alone(tmp_path):
    whole, x = _Guarded().eval(), torch.randn(16, 3, 8, 8)
    alone, fresh = copy.deepcopy(whole.body), copy.deepcopy(whole)
    for model in (whole, alone):
        paring.fold_bn(model, example_input=x)
        paring.quantize(model, placement="auto", example_input=x)
        paring.calibrate(model, [x])
    assert whole(x).equal(alone(x)) and not whole(x).equal(fresh(x))
    paring.export_onnx(whole, x, tmp_path / "model.onnx")
    assert Session(tmp_path / "model.onnx").count_layers()["float_layers"] == 0
    paring.save(whole, tmp_path / "model.ckpt")
    assert paring.load(tmp_path / "model.ckpt", fresh)(x).equal(whole(x))
