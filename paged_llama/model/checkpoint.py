"""Reading a model's weights from Hugging Face's safetensors files or Meta's .pth files.

The two formats name and arrange the weights differently. `Checkpoint` hides that: it returns every
weight under Hugging Face's name and in Hugging Face's layout. weights.py builds the `Model` from
those tensors.
"""

import math
import pickle
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from paged_llama.base.errors import BadInput, OutOfMemory, first_line
from paged_llama.base.terminal import note
from paged_llama.base.units import counted
from paged_llama.model.config import Config
from paged_llama.model.folder import (
    describe_other_folder,
    is_meta,
    refuse_lfs_pointer,
    weight_files,
)

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
NORM = "model.norm"

_META_NAMES = {  # a part of a weight's name: Hugging Face's -> Meta's
    EMBEDDING: "tok_embeddings",
    HEAD: "output",
    NORM: "norm",
    "model.layers": "layers",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}
# When mmap runs out of memory, torch and safetensors say so only in the error's text, which is
# that of ENOMEM or of Windows's error 1455.
_NO_MEMORY = re.compile("cannot allocate memory|paging file|error 1455", re.IGNORECASE)

Shape = tuple[int, ...]
Shard = dict[str, Tensor]  # the tensors of one file
Read = Callable[[str], Tensor]  # returns a weight by its name, usually as a view of the mapped file


def shapes(config: Config) -> dict[str, Shape]:
    """The name and shape of every weight. A matrix has the shape (outputs, inputs)."""
    found: dict[str, Shape] = {EMBEDDING: (config.vocab, config.dim), NORM: (config.dim,)}
    if not config.tied:
        found[HEAD] = (config.vocab, config.dim)
    layer = _layer_shapes(config)
    for index in range(config.layers):
        for name, shape in layer.items():
            found[f"model.layers.{index}.{name}"] = shape
    return found


def _layer_shapes(config: Config) -> dict[str, Shape]:
    q_width = config.heads * config.head_dim
    kv_width = config.kv_heads * config.head_dim
    layer: dict[str, Shape] = {
        "input_layernorm": (config.dim,),
        "post_attention_layernorm": (config.dim,),
        "self_attn.q_proj": (q_width, config.dim),
        "self_attn.k_proj": (kv_width, config.dim),
        "self_attn.v_proj": (kv_width, config.dim),
        "self_attn.o_proj": (config.dim, q_width),
        "mlp.gate_proj": (config.hidden, config.dim),
        "mlp.up_proj": (config.hidden, config.dim),
        "mlp.down_proj": (config.dim, config.hidden),
    }
    if config.qkv_bias:
        layer["self_attn.q_proj.bias"] = (q_width,)
        layer["self_attn.k_proj.bias"] = (kv_width,)
        layer["self_attn.v_proj.bias"] = (kv_width,)
    if config.qk_norm:
        layer["self_attn.q_norm"] = (config.head_dim,)
        layer["self_attn.k_norm"] = (config.head_dim,)
    return layer


def parameters(config: Config) -> int:
    """The model's parameter count."""
    return sum(math.prod(shape) for shape in shapes(config).values())


class Checkpoint:
    """A folder's weights. The constructor checks their names and shapes against the config.

    A checkpoint may be split into several files, called shards. A Hugging Face shard holds some of
    the weights, each whole. A Meta shard holds a slice of every matrix, for one of several GPUs.
    """

    def __init__(self, folder: Path, config: Config) -> None:
        self.folder = folder
        self.config = config
        self.is_meta = is_meta(folder)
        self.files = weight_files(folder)
        self._check_files()

        shards = self._map_files()
        stored = {name: weight for shard in shards for name, weight in shard.items()}
        self.tied = self._is_tied(stored)
        self.embedding_is_stored_as_head = self.tied and self._stored_name(EMBEDDING) not in stored
        self.shapes = shapes(replace(config, tied=self.tied))
        for name in self.shapes:
            self._check_shape(name, self._slices(shards, name))
        self._check_unused_weights(set(stored))
        self.dtype = self._slices(shards, EMBEDDING)[0].dtype

    def reader(self) -> Read:
        """Return a function that reads a weight by its name.

        Each call memory-maps the files again. The files are unmapped once the caller drops the
        function and its tensors, so weights that were copied do not occupy memory twice.
        """
        shards = self._map_files()

        def read(name: str) -> Tensor:
            slices = self._slices(shards, name)
            weight = slices[0]
            if len(slices) > 1:
                axis = _concat_axis(slices, self.shapes[name])
                assert axis is not None, "the constructor has checked the shapes"
                weight = torch.cat(slices, axis)
            if self.is_meta and name.endswith(("q_proj", "k_proj")):
                weight = _reorder_for_rope(weight, self.config.head_dim)
            return weight.detach()

        return read

    def _check_files(self) -> None:
        for path in self.files:
            if path.is_file():
                refuse_lfs_pointer(path)
                continue
            description = describe_other_folder(self.folder)
            if description:
                raise BadInput(f"{self.folder} {description}")
            if any(self.folder.glob("pytorch_model*.bin")):
                raise BadInput(f"the checkpoint lacks {path} (pytorch_model.bin is not read)")
            raise BadInput(f"the checkpoint lacks {path} (download the model again)")

    def _map_files(self) -> list[Shard]:
        return [_map_file(path) for path in self.files]

    def _is_tied(self, stored: Shard) -> bool:
        """Whether the embedding is the output layer too, decided as transformers decides it."""
        embedding = stored.get(self._stored_name(EMBEDDING))
        head = stored.get(self._stored_name(HEAD))
        if self.is_meta and head is None:  # params.json has no setting for this
            return True
        if self.config.tied and embedding is not None and head is not None:
            return torch.equal(embedding, head)  # a stored head that differs overrides the config
        return self.config.tied

    def _stored_name(self, name: str) -> str:
        """The key under which the files store a weight."""
        if self.is_meta:
            for part, meta_part in _META_NAMES.items():
                name = name.replace(part, meta_part)
        return name if name.endswith(".bias") else f"{name}.weight"

    def _slices(self, shards: list[Shard], name: str) -> list[Tensor]:
        """A weight's slices: one from each shard for Meta's matrices, and otherwise just one."""
        under_other_name = name == EMBEDDING and self.embedding_is_stored_as_head
        stored_name = self._stored_name(HEAD if under_other_name else name)
        slices = [shard[stored_name] for shard in shards if stored_name in shard]
        if not slices:
            lacking = f"{stored_name}, which its config calls for"
            raise BadInput(f"the checkpoint in {self.folder} lacks {lacking}")
        dtype = slices[0].dtype
        if dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise BadInput(f"{stored_name} is {dtype}: quantised weights are not supported")
        is_matrix = len(self.shapes[name]) == 2
        return slices if self.is_meta and is_matrix else slices[:1]

    def _check_shape(self, name: str, slices: list[Tensor]) -> None:
        wanted = self.shapes[name]
        if _concat_axis(slices, wanted) is not None:
            return
        shape = tuple(slices[0].shape)
        found = f"{len(slices)} x {shape}" if len(slices) > 1 else f"{shape}"
        hint = "; is a shard missing?" if self.is_meta else ""
        where = f"{self._stored_name(name)} in {self.folder}"
        raise BadInput(f"{where} is {found}, but the config says {wanted}{hint}")

    def _check_unused_weights(self, stored_names: set[str]) -> None:
        """Refuse or report extra weights, which suggest that the config describes another model."""
        layers = self.config.layers
        if self._stored_name(f"model.layers.{layers}.input_layernorm") in stored_names:
            raise BadInput(f"{self.folder} has more layers than the {layers} in its config")
        used = {self._stored_name(name) for name in [*self.shapes, HEAD]}
        # Older checkpoints store RoPE's frequencies, which we compute.
        unused = sorted(n for n in stored_names - used if not n.endswith(("inv_freq", "freqs")))
        if any(name.endswith(".bias") for name in unused):
            cause = "a model with biases other than Qwen2's is not supported"
            raise BadInput(f"{self.folder}: {cause}")
        if unused:
            weights = counted(len(unused), "stored weight")
            note(f"the config has no use for {weights}, such as {unused[0]}")


def _concat_axis(slices: list[Tensor], wanted: Shape) -> int | None:
    """The axis along which the slices concatenate to the shape `wanted`, or None if none does."""
    shape = slices[0].shape
    if any(part.shape != shape for part in slices):
        return None
    for axis in range(len(shape)):
        joined = list(shape)
        joined[axis] *= len(slices)
        if tuple(joined) == wanted:
            return axis
    return None


def _reorder_for_rope(weight: Tensor, head_dim: int) -> Tensor:
    """Reorder the rows of Meta's query or key matrix into Hugging Face's layout.

    RoPE rotates a head's numbers in pairs. Meta pairs neighbours, but Hugging Face and our scripts
    pair i with i + head_dim / 2. So each head's rows 0 1 2 3 4 5 become 0 2 4 1 3 5.
    """
    pairs: Tensor = weight.unflatten(0, (-1, head_dim // 2, 2))  # (heads, head_dim / 2, 2, inputs)
    return pairs.transpose(1, 2).flatten(0, 2)


def _map_file(path: Path) -> Shard:
    """A file's tensors, mapped into memory but not yet read."""
    try:
        if path.suffix == ".pth":
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            return {name: value for name, value in stored.items() if isinstance(value, Tensor)}
        with safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except pickle.UnpicklingError as error:
        reason = "holds more than tensors, and loading it could run code"
        raise BadInput(f"{path} {reason}; it was not loaded") from error
    except Exception as error:
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            size = f"{path.stat().st_size / 1e9:.2f} GB"
            raise OutOfMemory(f"the system refused to map the {size} of {path}") from error
        reason = f"is damaged or cut off: download it again ({first_line(error)[:80]})"
        raise BadInput(f"{path} {reason}") from error
