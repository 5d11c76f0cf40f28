"""Writing a model as one GGUF file, and reading its weights back as llama.cpp sees them.

A tensor's "key" is its name in transformers, which differs from its name in the file. Its "type" is one of GGML's
number formats, such as F16 or Q4_K. A transformer block that was removed may be written as an empty block, of zeros.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paring.calibration.blockwise.work import Result
from paring.errors import ParingError
from paring.formats.coded import Coded
from paring.formats.ggml import GGML_TYPES, GgmlType, packed_rows
from paring.graph.experts import EXPERT, separate_experts
from paring.graph.weights import as_linear_layers, transposed_if_needed
from paring.system.files import replacing
from paring.targets.llamacpp.architectures import architecture_of, constant_added_to, describe_model, row_order
from paring.targets.llamacpp.vocabulary import Vocabulary
from paring.targets.weights.writer import Writer

try:
    import gguf
except ImportError as error:
    raise ParingError(
        "target=llamacpp needs the llamacpp extra: pip install '.[llamacpp]' in Paring's folder"
    ) from error

_CONFIG_KEY = "paring.transformers_config"  # the entry of the file's metadata from which `read_model` builds the model
_FILE_TYPES = {"Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "Q3_K": "Q3_K_S"}
"""llama.cpp's name for a file that is mostly of one type, where that is not the type's own."""


def _places(config: Any) -> Callable[[str], tuple[str, int | None]]:
    """Return a function that says where the file holds the tensor that has a given key in transformers.

    The function returns the tensor's name in the file, and the expert's number within that tensor, or None.
    """
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture_of(config).upper()], config.num_hidden_layers)

    def place(key: str) -> tuple[str, int | None]:
        if found := EXPERT.match(key):
            block = re.findall("[0-9]+", key)[0]  # the first number in a key is its transformer block's
            _, number, role = found.groups()  # the expert's number, and "gate", "up" or "down"
            return f"blk.{block}.ffn_{role}_exps.weight", int(number)
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise ParingError(f"llama.cpp has no place for the tensor {key}")
        return name, None

    return place


def _narrowest_type(weight: Tensor) -> GgmlType | None:
    """Return the type in which the weight takes the fewest bytes, or None if no type fits its shape."""
    if weight.dim() != 2:
        return None
    for ggml_type in GGML_TYPES.values():  # they are listed from the narrowest up
        # A type's `block` is no transformer block, but the number of weights that it packs together. A row must
        # hold a whole number of those.
        if weight.shape[1] % ggml_type.block == 0:
            return ggml_type
    return None


def empty_bytes(parameter: Tensor) -> int:
    """Return the bytes that this parameter takes in the file, if its block is written as an empty one."""
    ggml_type = _narrowest_type(parameter)
    # A parameter that no type fits stays in float32, at 4 bytes for each value.
    return 4 * parameter.numel() if ggml_type is None else int(ggml_type.bytes_for(*parameter.shape))


@dataclass
class GgufWriter(Writer):
    """Gathers the tensors of a GGUF file.

    A weight that is not rounded is stored in float16. Norms, biases, routers and positions stay in float32.
    """

    def __post_init__(self) -> None:
        self.place = _places(self.config)
        self.tensors: dict[str, tuple[str, list[Tensor]]] = {}
        """Maps a tensor's name in the file to its GGML type and its parts. A tensor of experts has a part for each
        expert, and these are added in order. Any other tensor has one part."""

    def _keep(self, key: str, type_name: str, rows: Tensor) -> None:
        """Hold a tensor of the GGML type with this name, such as "F16", with its rows in the file's order."""
        name, _ = self.place(key)  # an expert's number is not needed, since the experts come in order
        _, parts = self.tensors.setdefault(name, (type_name, []))
        parts.append(rows.cpu()[row_order(self.config, key, len(rows))])

    def add(self, key: str, tensor: Tensor) -> None:
        """Add a tensor that stays in float32, such as a norm's weight or a bias."""
        # `constant_added_to` is 0, except for Gemma's norms, which the file holds as 1 + weight.
        self._keep(key, "F32", tensor.detach().float() + constant_added_to(self.config, key))

    def add_weight(self, name: str, layer: nn.Module, weight: Result) -> None:
        """Add the weight of the layer `name`: in its GGML type if it was rounded, and else in float16."""
        # A `Coded` weight is one that was rounded, and is held as integer codes with their scales.
        values = weight.weight() if isinstance(weight, Coded) else weight.detach().half()
        key = f"{name}.weight"
        self.expect(key, transposed_if_needed(layer, values))  # the written file is later checked against these values
        if isinstance(weight, Coded):
            self._keep(key, weight.form.title, packed_rows(weight))
        elif len(values) == 1:  # a single row is stored as a vector
            self._keep(key, "F32", values[0].float())
        else:
            self._keep(key, "F16", values)

    def add_empty(self, prefix: str, block: nn.Module) -> None:
        """Add a block of zeros. Bytes of zero are weights of zero in every type, since their scales are zero."""
        for key, parameter in block.named_parameters():
            ggml_type = _narrowest_type(parameter)
            if ggml_type is None:
                self.add(prefix + key, torch.zeros(parameter.shape))
            else:
                zeros = torch.zeros(empty_bytes(parameter), dtype=torch.uint8)
                self._keep(prefix + key, ggml_type.title, zeros.reshape(len(parameter), -1))

    def _add_tensors(self, file: Any) -> str:
        """Move the tensors into a `gguf.GGUFWriter`, and return the type with the most bytes in transformer blocks."""
        bytes_by_type: Counter[str] = Counter()
        for name in list(self.tensors):
            type_name, parts = self.tensors.pop(name)
            rows = torch.stack(parts) if "_exps" in name else parts[0]  # `_places` gives experts such names
            file.add_tensor(name, rows.contiguous().numpy(), raw_dtype=gguf.GGMLQuantizationType[type_name])
            if name.startswith("blk") and type_name != "F32":
                bytes_by_type[type_name] += rows.nbytes
        return max(bytes_by_type, key=bytes_by_type.__getitem__, default="F16")

    def write(self, path: Path) -> None:
        architecture = architecture_of(self.config)
        if architecture == "qwen2moe" and self.tensors:  # llama.cpp cannot tie this family's head to its embedding
            self.tensors.setdefault("output.weight", self.tensors["token_embd.weight"])
        settings = json.loads(self.config.to_json_string(use_diff=False))
        # Leave out private keys, such as the model's local path, and "auto_map", which names code to import.
        settings = {key: value for key, value in settings.items() if key[0] != "_" and key != "auto_map"}
        with replacing(path) as stream:  # a temporary file, which takes the place of `path` once it is complete
            file = gguf.GGUFWriter(Path(stream.name), architecture)
            describe_model(file, self.config)
            Vocabulary(self.language.tokenizer).describe(file, self.config.vocab_size, self.language.generation)
            main_type = self._add_tensors(file)
            file.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_FILE_TYPES.get(main_type, main_type)}"])
            file.add_quantization_version(gguf.GGML_QUANT_VERSION)
            file.add_string(_CONFIG_KEY, json.dumps(settings))
            file.write_header_to_file()
            file.write_kv_data_to_file()
            file.write_tensors_to_file()
            file.close()


@torch.no_grad()
def read_model(path: Path) -> nn.Module:
    """Return a model of transformers with the file's weights, as the gguf package dequantizes them."""
    import transformers
    from transformers.initialization import no_init_weights

    try:
        reader = gguf.GGUFReader(path)
        config = transformers.AutoConfig.for_model(**json.loads(reader.fields[_CONFIG_KEY].contents()))
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise ParingError(f"{path} is not a GGUF file that Paring wrote, or is damaged") from error
    with no_init_weights():
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.tie_weights()
    for key, parameter in model.named_parameters():
        if ".experts." in key:
            parameter.fill_(0.01)  # `separate_experts` knows stacked experts by running them, which needs real values
    # Give the model the layout that it had when it was written, with a linear layer for each projection and expert.
    as_linear_layers(model)
    separate_experts(model)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    place = _places(config)
    for key, parameter in model.named_parameters():
        name, expert = place(key)
        stored = tensors[name]
        data = stored.data if expert is None else stored.data[expert]
        # Undo what the writer did: the constant that it added, and its order of the rows.
        values = torch.tensor(gguf.dequantize(data, stored.tensor_type)) - constant_added_to(config, key)
        values = values[row_order(config, key, len(values)).argsort()]
        layer = model.get_submodule(key.rpartition(".")[0])
        parameter.copy_(transposed_if_needed(layer, values) if values.dim() == 2 else values)
    return model.eval()  # type: ignore[no-any-return]
