"""Lowering a module, which is to turn it into the bytes of a `.pte` file, with as much as possible in XNNPACK.

ExecuTorch plans all memory ahead, so each dynamic axis needs a largest size. An operator that XNNPACK does not take
runs on one of ExecuTorch's "portable" kernels, which are far slower.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from paring.errors import ParingError, name_some
from paring.graph.axes import Axes
from paring.graph.trees import NamedTensors, tensor_list
from paring.system.files import PlainData
from paring.targets.executorch.integer_layers import choose_kernels
from paring.targets.executorch.library import import_executorch
from paring.targets.executorch.replacements import REPLACEMENTS
from paring.targets.executorch.runner import METADATA_METHOD
from paring.targets.programs import silenced, traced_example

# The operators whose names start like this only work out sizes or make views, so they are not counted as slow.
_BOOKKEEPING = ("executorch_prim::", "aten::sym_")
_MOST_PLANNED_BYTES = 4 * 2**30  # 4 GB is more than a phone gives an app


@dataclass
class Lowered:
    """A file's bytes, and what was found out about the file while it was made."""

    content: bytes
    portable_operators: dict[str, int]
    """How often each operator occurs outside XNNPACK, the commonest first."""
    nonzeros: NamedTensors
    """For each weight that went into the file, where it is not zero."""


@contextmanager
def _tracing() -> Iterator[None]:
    """Hide what tracing prints, and switch off torch's conv libraries NNPACK and oneDNN.

    To choose among them, torch tests whether a batch has at least 16 samples. A trace would keep the answer as a
    condition on the dynamic batch, and so limit the batch to 15.
    """
    with silenced(), torch.backends.nnpack.flags(enabled=False), torch.backends.mkldnn.flags(enabled=False):
        yield


def bounded_capture(entry: nn.Module, axes: Axes, largest: Mapping[str, int]) -> ExportedProgram:
    """Capture `entry` with torch.export. Each named axis is dynamic, up to its `largest` size."""
    tensors = tuple(tensor_list(traced_example(axes)))
    sizes_by_tensor = torch.export.ShapesCollection()
    for tensor, named in zip(tensors, axes.named, strict=True):  # `named` is {axis: its name} for one tensor
        sizes_by_tensor[tensor] = {axis: Dim.DYNAMIC(max=largest[name]) for axis, name in named.items()}
    with _tracing():
        return torch.export.export(entry, tensors, dynamic_shapes=sizes_by_tensor, strict=False)


def _portable_operators(plan: Any) -> dict[str, int]:
    """Count the calls of each portable kernel, and refuse an operator that the runtime has no kernel for.

    `plan` is ExecuTorch's execution plan of one method. Its instructions are in one list, the first of its `chains`.
    A `KernelCall` among them runs outside XNNPACK.
    """
    from executorch.exir.schema import KernelCall
    from executorch.runtime import Runtime

    calls = [step.instr_args for step in plan.chains[0].instructions]
    operators = [plan.operators[call.op_index] for call in calls if isinstance(call, KernelCall)]
    known = Runtime.get().operator_registry.operator_names
    # The runtime knows an operator as "aten::add.out", say, or without the dot if its overload has no name.
    missing = {op.name for op in operators if f"{op.name}.{op.overload}".rstrip(".") not in known}
    if missing:
        raise ParingError(f"ExecuTorch has no kernel for {name_some(sorted(missing))}")
    names = [op.name for op in operators if not op.name.startswith(_BOOKKEEPING)]
    counts = Counter(name.partition("::")[2] for name in names)  # "aten::add" is counted as "add"
    return dict(counts.most_common())


def lower(program: ExportedProgram, axes: Axes, largest: Mapping[str, int], metadata: PlainData) -> Lowered:
    """Lower a program that `bounded_capture` has made with these `axes` and `largest` sizes.

    The file stores `metadata`, and adds the key "layers", which says how many run on integers and how many in float.
    """
    import_executorch()
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    from paring.targets.executorch.partitioning import prepare_for_partitioner

    with _tracing():
        module = program.run_decompositions(REPLACEMENTS).module(check_guards=False)
        layer_counts = choose_kernels(module)
        # The edited graph no longer reads some of the module's tensors, but ExecuTorch would still store them. A new
        # `GraphModule` takes only those that its graph reads.
        program = bounded_capture(fx.GraphModule(module, module.graph), axes, largest)
        # "Edge" is ExecuTorch's own set of operators. The partitioner picks the parts of the graph that XNNPACK runs.
        edge = to_edge_transform_and_lower(
            program,
            transform_passes=[prepare_for_partitioner],
            partitioner=[XnnpackPartitioner()],
            constant_methods={METADATA_METHOD: json.dumps({**metadata, "layers": layer_counts})},
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
        lowered = edge.to_executorch()
    (plan,) = [plan for plan in lowered.executorch_program.execution_plan if plan.name == "forward"]
    planned_bytes = sum(plan.non_const_buffer_sizes)  # the runtime allocates all of this when it loads the file
    if planned_bytes > _MOST_PLANNED_BYTES:
        raise ParingError(
            f"its tensors would take {planned_bytes / 2**30:,.0f} GB at the largest sizes; lower export.largest"
        )
    constants = {**program.state_dict, **program.constants}
    nonzeros = {name: x != 0 for name, x in constants.items() if isinstance(x, Tensor) and x.dim() > 1}
    return Lowered(lowered.buffer, _portable_operators(plan), nonzeros)
