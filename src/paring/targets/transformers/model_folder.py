"""A language model as a folder that `transformers` loads: quantized layers are in the compressed-tensors format."""

import copy
import hashlib
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paring.errors import ParingError
from paring.formats.groups import Coded, Format
from paring.graph.weights import turned
from paring.layers.compressed import CompressedLinear
from paring.manifest import Manifest


def digest_of(tensor: Tensor) -> str:
    return hashlib.sha256((tensor.detach().float().cpu() + 0.0).contiguous().numpy().data).hexdigest()


def packing() -> Any:
    try:
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    except ImportError as error:
        raise ParingError("a quantized language model needs the hf extra: pip install '.[hf]'") from error
    return pack_to_int32


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def packs(layer: nn.Module) -> bool:
    """transformers loads a packed `Conv1D` with random weights, and fails on an embedding or a subclass."""
    return type(layer) in (nn.Linear, CompressedLinear) and not hasattr(layer, "unpackable")


class ModelFolder:
    """Gathers the tensors. `digests` has one for each, as it should be once the folder is loaded."""

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        self.config, self.dtype = copy.deepcopy(config), dtype
        self.tensors: dict[str, Tensor] = {}
        self.digests: dict[str, str] = {}
        self.formats: dict[Format, list[str]] = {}

    def add(self, key: str, tensor: Tensor) -> None:
        self.tensors[key] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        if not self.tensors[key].isfinite().all():
            raise ParingError(f"{key} is not finite in {tensor.dtype}")
        self.digests[key] = digest_of(tensor)

    def add_weight(self, name: str, layer: nn.Module, weight: Tensor) -> None:
        self.add(f"{name}.weight", turned(layer, weight).to(self.dtype) + 0.0)  # -0.0 would zip worse

    def add_coded(self, name: str, layer: nn.Module, weight: Coded, form: Format) -> None:
        self.add_weight(name, layer, weight.weight())
        if not packs(layer):
            return
        del self.tensors[f"{name}.weight"]
        codes, zeros = ((part.short() - (1 << form.bits - 1)).to(torch.int8) for part in (weight.codes, weight.zeros))
        parts = {"packed": packing()(codes, form.bits), "scale": weight.scales.to(self.dtype)}
        parts["shape"] = torch.tensor(codes.shape)
        if not form.symmetric:
            parts["zero_point"] = packing()(zeros, form.bits, packed_dim=0)
        self.tensors |= {f"{name}.weight_{key}": part.contiguous() for key, part in parts.items()}
        self.formats.setdefault(form, []).append(name)

    def _quantization(self) -> dict[str, Any]:
        from compressed_tensors import __version__
        from compressed_tensors.quantization import QuantizationConfig

        groups = {
            f"group_{index}": {
                "targets": names,
                "format": "pack-quantized",
                "weights": {
                    "num_bits": form.bits,
                    "symmetric": form.symmetric,
                    **({"strategy": "group", "group_size": form.group_size} if form.group_size else {}),
                    **({} if form.group_size else {"strategy": "channel"}),
                },
            }
            for index, (form, names) in enumerate(self.formats.items())
        }
        fields = {"config_groups": groups, "format": "pack-quantized", "quantization_status": "compressed"}
        return {**QuantizationConfig.model_validate(fields).model_dump(mode="json"), "version": __version__}

    def write(self, folder: Path, model: Any, *companions: Any) -> None:
        """`companions` save themselves, as a tokenizer does. It does not load until `config.json` is there, last."""
        from huggingface_hub import save_torch_state_dict
        from transformers.dynamic_module_utils import custom_object_save

        partial = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        self.config.dtype = self.dtype
        if self.formats:
            self.config.quantization_config = self._quantization()
        if model.is_remote_code():
            custom_object_save(model, partial, config=self.config)
        for part in (self.config, *(part for part in companions if part is not None)):
            part.save_pretrained(partial)
        save_torch_state_dict(self.tensors, partial)
        self.tensors = {}
        for path in partial.glob("*.safetensors"):  # safetensors leaves them to their owner alone
            shutil.copymode(partial / "config.json", path)
        manifest = Manifest(folder.parent)
        files = {f"{folder.name}/{p.relative_to(partial).as_posix()}": p for p in partial.rglob("*") if p.is_file()}
        manifest.require_free(files)
        manifest.remove(name for name in manifest.digests if name.startswith(f"{folder.name}/"))
        for name, path in sorted(files.items(), key=lambda item: item[1].name == "config.json"):
            manifest.install(path, name)
        shutil.rmtree(partial)
