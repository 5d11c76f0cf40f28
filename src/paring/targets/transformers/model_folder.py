"""A language model as a folder that `transformers` loads: quantized layers are in the compressed-tensors format.

A layer is "packed" if it is stored in that format, as codes and scales, and not as rounded floats. A `form` is a number
format. If it `rounds_inputs`, the runtime also rounds the layer's inputs to 8 bits. A mixture is a mixture of experts.
"""

import copy
import shutil
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from paring.calibration.blockwise.work import Result, dequantized
from paring.errors import ParingError, warn
from paring.formats.coded import Coded
from paring.formats.groups import Fp8Format, IntegerFormat
from paring.graph.experts import EXPERT, stacked_again
from paring.graph.trees import NamedTensors
from paring.graph.weights import transposed_if_needed
from paring.layers.compressed import CompressedLinear
from paring.system.files import PlainData
from paring.system.manifest import Manifest
from paring.targets.weights.writer import Writer


def import_packer() -> Any:
    """Return compressed-tensors' function that packs codes into int32."""
    try:
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    except ImportError as error:
        raise ParingError("a quantized language model needs the hf extra: pip install '.[hf]'") from error
    return pack_to_int32


def can_pack(layer: nn.Module, form: IntegerFormat) -> bool:
    """Return whether transformers can load this layer packed.

    It cannot in these cases:
    - It gives a packed `Conv1D` random weights, and fails on a packed embedding or subclass of `nn.Linear`.
    - It drops the zero points of a mixture's expert, whose layers Paring marks with the attribute `routed`. An expert
      with rounded inputs is not packed either.
    - The model's initialisation reads the layer's `weight`, which a packed layer lacks. Paring marks such a layer with
      the attribute `never_packed`.
    """
    if hasattr(layer, "routed"):
        return form.symmetric and not form.rounds_inputs
    return type(layer) in (nn.Linear, CompressedLinear) and not hasattr(layer, "never_packed")


def _packed_tensors(weight: Coded, form: IntegerFormat, dtype: torch.dtype) -> NamedTensors:
    """Return the tensors in which compressed-tensors holds a weight, by their names within the layer."""
    # A `Coded` weight has its `codes`, and in `parts` their scales and any zero points.
    tensors = {"weight_scale": weight.parts["scales"].to(dtype)}
    if isinstance(form, Fp8Format):
        tensors["weight"] = weight.codes.view(torch.float8_e4m3fn)
        return tensors

    def signed(codes: Tensor) -> Tensor:
        """Shift Paring's codes, which count from 0, so that they lie around 0."""
        return (codes.short() - form.middle).to(torch.int8)

    codes = signed(weight.codes)
    if form.rounds_inputs:  # this format keeps a byte for each code
        tensors["weight"] = codes
    else:
        tensors["weight_packed"] = import_packer()(codes, form.bits)
        tensors["weight_shape"] = torch.tensor(codes.shape)
    if not form.symmetric:
        tensors["weight_zero_point"] = import_packer()(signed(weight.parts["zeros"]), form.bits, packed_dim=0)
    return tensors


def _config_group(form: IntegerFormat, targets: list[str]) -> PlainData:
    """Return compressed-tensors' description of the layers that have one format. `targets` has their names."""
    number_type = "float" if isinstance(form, Fp8Format) else "int"
    numbers = {"num_bits": form.bits, "symmetric": form.symmetric, "type": number_type}
    strategy = {"strategy": "group", "group_size": form.group_size} if form.group_size else {"strategy": "channel"}
    return {
        "targets": targets,
        "format": f"{number_type}-quantized" if form.rounds_inputs else "pack-quantized",
        "weights": numbers | strategy,
        "input_activations": numbers | {"strategy": "token", "dynamic": True} if form.rounds_inputs else None,
    }


def _install(staging: Path, folder: Path) -> None:
    """Replace the files that Paring wrote in `folder` by those in the folder `staging`. `config.json` is moved last."""
    manifest = Manifest(folder.parent)  # the list of the files that Paring has written there
    files = {
        f"{folder.name}/{file.relative_to(staging).as_posix()}": file for file in staging.rglob("*") if file.is_file()
    }
    manifest.require_free(files)  # refuses to overwrite a file of the user's
    # Delete the files of any earlier export.
    manifest.remove(name for name in manifest.digests if name.startswith(f"{folder.name}/"))
    # False sorts first, so `config.json` comes last. Until then, a half-installed folder does not load.
    for name, file in sorted(files.items(), key=lambda item: item[1].name == "config.json"):
        manifest.install(file, name)
    shutil.rmtree(staging)


@dataclass
class ModelFolder(Writer):
    """Gathers the tensors of a model's folder, and writes it.

    From the base class come `stack`, the dense model taken apart into its blocks, and `language`, which has the
    tokenizer. Its method `expect` keeps in `digests` a hash of each tensor that the loaded folder must give back.
    """

    tensors: NamedTensors = field(default_factory=dict)
    packed_layers: dict[tuple[IntegerFormat, bool], list[str]] = field(default_factory=dict)
    """The names of the packed layers, by their format and by whether they are experts."""
    packs_experts = True
    """False once an expert could not be packed. Experts load only if all of them are packed, or none is."""

    def add(self, key: str, tensor: Tensor) -> None:
        self.tensors[key] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        self.expect(key, tensor)

    def add_weight(self, name: str, layer: nn.Module, weight: Result) -> None:
        """Add the weight of the layer `name`: packed if it is `Coded` and would load so, and otherwise as floats."""
        # The plain weight is always added, since the loaded folder is compared with it. Packed tensors replace it
        # below. Adding zero turns -0.0, which would zip worse, into 0.0.
        self.add(f"{name}.weight", transposed_if_needed(layer, dequantized(weight)).to(self.stack.dtype) + 0.0)
        if not isinstance(weight, Coded):
            return
        form = cast(IntegerFormat, weight.form)
        is_expert = hasattr(layer, "routed")
        is_packed = can_pack(layer, form)
        if is_expert:
            self.packs_experts &= is_packed
            is_packed = self.packs_experts
        if not is_packed:
            warn(
                "transformers loads only plain linear layers in the compressed-tensors format, so others, such as "
                "Conv1D, embeddings, Mamba's and experts with rounded inputs, are stored rounded but unpacked, "
                "and are no smaller"
            )
            return
        del self.tensors[f"{name}.weight"]
        for key, tensor in _packed_tensors(weight, form, self.stack.dtype).items():
            self.tensors[f"{name}.{key}"] = tensor.cpu().contiguous()
        self.packed_layers.setdefault((form, is_expert), []).append(name)

    def _quantization(self) -> PlainData:
        """Return the `quantization_config` for `config.json`."""
        from compressed_tensors import __version__
        from compressed_tensors.quantization import QuantizationConfig

        groups = {}
        for index, ((form, is_expert), names) in enumerate(self.packed_layers.items()):
            # The targets are the layers' names, except that one pattern stands for all the experts.
            groups[f"group_{index}"] = _config_group(form, [r"re:.*\.experts\.\d+\..*"] if is_expert else names)
        # These are the layers that still have a plain matrix as their weight.
        layers = (
            key.removesuffix(".weight")
            for key, tensor in self.tensors.items()
            if tensor.dim() == 2 and key.endswith(".weight")
        )
        packed = set(chain(*self.packed_layers.values()))
        # vLLM needs every layer that is not packed to be listed by name.
        ignored = dict.fromkeys(name for name in (*layers, "lm_head") if name not in packed)
        described = QuantizationConfig(
            config_groups=groups,
            format=groups["group_0"]["format"],
            ignore=list(ignored),
            quantization_status="compressed",
        )
        return {**described.model_dump(mode="json"), "version": __version__}

    def _original_keys(self) -> dict[str, str]:
        """Return a map from the model's keys to the keys that its original checkpoint has.

        transformers renames a mixture's tensors and stacks its experts while loading. It can undo that on a state
        dict, but does not say which key became which. So each tensor is replaced by its own number, and the numbers
        are read back from the result. A key whose tensor stays stacked with others is left out of the map.
        """
        from transformers.core_model_loading import revert_weight_conversion

        keys = list(self.digests)  # the keys of all the tensors that were added, as the unpacked model has them
        # `stacked_again` joins the experts' separate weights into the stacked tensors that transformers uses.
        numbered = stacked_again({key: torch.tensor([[number]]) for number, key in enumerate(keys)})
        return {
            keys[int(number)]: original_key
            for original_key, number in revert_weight_conversion(self.stack.model, numbered).items()
            if number.numel() == 1
        }

    def _mixture_tensors(self) -> NamedTensors:
        """Return the tensors of a mixture of experts under the keys of its original checkpoint, which vLLM expects.

        The exception is a model in which other layers are packed but the experts are not. Its experts are stacked
        instead, since transformers would otherwise take them for packed ones, and fail.
        """
        has_packed_experts = any(is_expert for _, is_expert in self.packed_layers)
        if self.packed_layers and not has_packed_experts:
            return stacked_again(self.tensors)
        original_keys = self._original_keys()
        renamed = {}
        for key, tensor in self.tensors.items():
            # A packed weight's tensors, such as `weight_scale`, are renamed as its `weight` would be.
            # The stem of "a.weight_scale" is "a.weight". A key without ".weight" is its own stem.
            layer, separator, _ = key.rpartition(".weight")
            stem = layer + separator if separator else key
            renamed[original_keys.get(stem, stem) + key.removeprefix(stem)] = tensor
        return renamed

    def write(self, path: Path) -> None:
        """Write the folder. It does not load until `config.json` is there, which comes last."""
        from huggingface_hub import save_torch_state_dict
        from transformers.dynamic_module_utils import custom_object_save

        # The files are written to a hidden folder first, and moved into place once all are there.
        staging = path.with_name(f".{path.name}.partial")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        model = self.stack.model
        config = copy.deepcopy(self.config)
        config.dtype = self.stack.dtype
        config.architectures = config.architectures or [type(model).__name__]
        vars(config).pop("is_text_part", None)  # Paring's own mark on the text part of a larger model
        if self.packed_layers:
            config.quantization_config = self._quantization()
        if model.is_remote_code():  # the model brings its own code, which is copied into the folder
            custom_object_save(model, staging, config=config)
        for component in (config, self.language.tokenizer, self.language.generation):
            if component is not None:
                component.save_pretrained(staging)
        if any(map(EXPERT.match, self.digests)):  # some key is an expert's
            self.tensors = self._mixture_tensors()
        save_torch_state_dict(self.tensors, staging)
        self.tensors = {}  # frees their memory
        for file in staging.glob("*.safetensors"):  # safetensors makes its files readable only by their owner
            shutil.copymode(staging / "config.json", file)
        _install(staging, path)
