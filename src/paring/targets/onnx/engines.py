"""For each runtime that takes an ONNX file: how the file is finished, what it forbids, and what runs it here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import onnx

from paring.targets.onnx import tensorrt
from paring.targets.onnx.float_layers import speed_up_float_layers
from paring.targets.onnx.openvino import OpenVinoSession
from paring.targets.onnx.runtime import Session
from paring.targets.target import Runner


@dataclass(frozen=True)
class Engine:
    open: Callable[..., Runner]
    """(path or bytes, threads=) -> a session"""
    runs_in: str
    finish: Callable[[onnx.GraphProto], None] = lambda graph: None
    broken_rules: Callable[[onnx.ModelProto], list[str]] = lambda model: []
    packs: bool = True
    """It loads the operators that expand packed weights."""
    drops_zeros: bool = True
    """It puts zeros back while loading, and not on every call."""


ENGINES = {
    "cpu": Engine(Session, "ONNX Runtime", finish=speed_up_float_layers),
    "openvino": Engine(OpenVinoSession, "OpenVINO", drops_zeros=False),
    "tensorrt": Engine(partial(Session, fused=False), "ONNX Runtime", broken_rules=tensorrt.broken_rules, packs=False),
}
