"""A language model as a folder that `transformers` loads: quantized layers are in the compressed-tensors format."""

import copy
import shutil
import warnings
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from paring.errors import ParingError, ParingWarning
from paring.formats.coded import Coded
from paring.formats.groups import Fp8Format, IntegerFormat
from paring.graph.experts import EXPERT, stacked_again
from paring.graph.weights import turned
from paring.layers.compressed import CompressedLinear
from paring.system.manifest import Manifest
from paring.targets.weights.digests import digest_of
from paring.targets.weights.shipment import Writer


def packing() -> Any:
    try:
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    except ImportError as error:
        raise ParingError("a quantized language model needs the hf extra: pip install '.[hf]'") from error
    return pack_to_int32


def packs(layer: nn.Module, form: IntegerFormat) -> bool:
    """Return whether transformers can load this layer packed.

    It gives a packed `Conv1D` random weights, fails on an embedding or a subclass, and drops an expert's zero points.
    """
    if hasattr(layer, "routed"):
        return form.symmetric and not form.rounds_inputs
    return type(layer) in (nn.Linear, CompressedLinear) and not hasattr(layer, "unpackable")


class ModelFolder(Writer):
    """`digests` has one for each tensor, as it should be once the folder is loaded. `companions` save themselves."""

    def __init__(self, model: Any, config: Any, dtype: torch.dtype, *companions: Any) -> None:
        self.model, self.config, self.dtype, self.companions = model, copy.deepcopy(config), dtype, companions
        self.tensors: dict[str, Tensor] = {}
        self.digests: dict[str, str] = {}
        self.formats: dict[tuple[IntegerFormat, bool], list[str]] = {}
        """The layers of each format, with experts apart."""
        self.packs_experts = True
        """Experts load only if all are packed or none is."""

    def add(self, key: str, tensor: Tensor) -> None:
        if key not in self.digests:
            self.tensors[key] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            if not self.tensors[key].isfinite().all():
                raise ParingError(f"{key} is not finite in {tensor.dtype}")
            self.digests[key] = digest_of(tensor)

    def add_weight(self, name: str, layer: nn.Module, weight: Tensor | Coded) -> None:
        values = weight.weight() if isinstance(weight, Coded) else weight
        self.add(f"{name}.weight", turned(layer, values).to(self.dtype) + 0.0)  # -0.0 would zip worse
        if not isinstance(weight, Coded):
            return
        form, is_expert = cast(IntegerFormat, weight.form), hasattr(layer, "routed")
        self.packs_experts &= not is_expert or packs(layer, form)
        if not packs(layer, form) or (is_expert and not self.packs_experts):
            message = (
                "transformers loads only plain linear layers in the compressed-tensors format, so others, such as "
                "Conv1D, embeddings, Mamba's and experts with rounded inputs, are stored rounded but unpacked, "
                "and are no smaller"
            )
            warnings.warn(message, ParingWarning, stacklevel=1)
            return
        del self.tensors[f"{name}.weight"]
        parts = {"weight_scale": weight.parts["scales"].to(self.dtype)}
        if isinstance(form, Fp8Format):
            parts["weight"] = weight.codes.view(torch.float8_e4m3fn)
        else:
            codes, zeros = (
                (part.short() - (1 << form.bits - 1)).to(torch.int8) for part in (weight.codes, weight.parts["zeros"])
            )
            if form.rounds_inputs:
                parts["weight"] = codes
            else:
                parts |= {"weight_packed": packing()(codes, form.bits), "weight_shape": torch.tensor(codes.shape)}
            if not form.symmetric:
                parts["weight_zero_point"] = packing()(zeros, form.bits, packed_dim=0)
        self.tensors |= {f"{name}.{key}": part.cpu().contiguous() for key, part in parts.items()}
        self.formats.setdefault((form, is_expert), []).append(name)

    def differences(self, loaded: nn.Module) -> list[str]:
        state = loaded.state_dict()
        return [key for key, digest in self.digests.items() if key not in state or digest_of(state[key]) != digest]

    def _quantization(self) -> dict[str, Any]:
        from compressed_tensors import __version__
        from compressed_tensors.quantization import QuantizationConfig

        groups: dict[str, dict[str, Any]] = {}
        for index, ((form, routed), names) in enumerate(self.formats.items()):
            numbers = {
                "num_bits": form.bits,
                "symmetric": form.symmetric,
                "type": "float" if isinstance(form, Fp8Format) else "int",
            }
            strategy = (
                {"strategy": "group", "group_size": form.group_size} if form.group_size else {"strategy": "channel"}
            )
            groups[f"group_{index}"] = {
                "targets": [r"re:.*\.experts\.\d+\..*"] if routed else names,
                "format": f"{numbers['type']}-quantized" if form.rounds_inputs else "pack-quantized",
                "weights": numbers | strategy,
                "input_activations": numbers | {"strategy": "token", "dynamic": True} if form.rounds_inputs else None,
            }
        layers = (
            key.removesuffix(".weight")
            for key, tensor in self.tensors.items()
            if tensor.dim() == 2 and key.endswith(".weight")
        )
        packed = {name for names in self.formats.values() for name in names}
        ignored = dict.fromkeys(name for name in (*layers, "lm_head") if name not in packed)  # vLLM wants each named
        fields = {"config_groups": groups, "format": groups["group_0"]["format"], "ignore": list(ignored)}
        described = QuantizationConfig.model_validate(fields | {"quantization_status": "compressed"})
        return {**described.model_dump(mode="json"), "version": __version__}

    def _as_first_published(self) -> dict[str, Tensor]:
        """Return the tensors under the names that a mixture's original checkpoint has, which vLLM expects."""
        from transformers.core_model_loading import revert_weight_conversion

        if self.formats and not any(routed for _, routed in self.formats):
            return stacked_again(self.tensors)  # or transformers would take the experts for packed ones, and fail
        keys = list(self.digests)
        numbered = stacked_again({key: torch.tensor([[number]]) for number, key in enumerate(keys)})
        names = {
            keys[int(number)]: key
            for key, number in revert_weight_conversion(self.model, numbered).items()
            if number.numel() == 1
        }
        parts = ((*key.rpartition(".weight"), tensor) for key, tensor in self.tensors.items())
        return {
            names.get(owner + mark, owner + mark) + rest if mark else names.get(rest, rest): t
            for owner, mark, rest, t in parts
        }

    def write(self, path: Path) -> None:
        """The folder does not load until `config.json` is there, which comes last."""
        from huggingface_hub import save_torch_state_dict
        from transformers.dynamic_module_utils import custom_object_save

        folder, model = path, self.model
        partial = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        self.config.dtype = self.dtype
        self.config.architectures = self.config.architectures or [type(model).__name__]
        vars(self.config).pop("is_text_part", None)
        if self.formats:
            self.config.quantization_config = self._quantization()
        if model.is_remote_code():
            custom_object_save(model, partial, config=self.config)
        for part in (self.config, *(part for part in self.companions if part is not None)):
            part.save_pretrained(partial)
        save_torch_state_dict(
            self._as_first_published() if any(map(EXPERT.match, self.digests)) else self.tensors, partial
        )
        self.tensors = {}
        for file in partial.glob("*.safetensors"):  # safetensors leaves them to their owner alone
            shutil.copymode(partial / "config.json", file)
        manifest = Manifest(folder.parent)
        files = {f"{folder.name}/{p.relative_to(partial).as_posix()}": p for p in partial.rglob("*") if p.is_file()}
        manifest.require_free(files)
        manifest.remove(name for name in manifest.digests if name.startswith(f"{folder.name}/"))
        for name, file in sorted(files.items(), key=lambda item: item[1].name == "config.json"):
            manifest.install(file, name)
        shutil.rmtree(partial)
