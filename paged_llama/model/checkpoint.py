"""Reading weights in either format, under Hugging Face's names and in its layout."""

import math
import pickle
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from paged_llama.base.errors import BadInput, OutOfMemory, first_line
from paged_llama.base.terminal import note
from paged_llama.model.config import Config, is_meta
from paged_llama.model.hub import weight_files

EMBEDDING, HEAD, NORM = "model.embed_tokens", "lm_head", "model.norm"
_LAYER = {  # a weight in each layer: Meta's name for it, and its axes
    "input_layernorm": ("attention_norm", "dim"),
    "post_attention_layernorm": ("ffn_norm", "dim"),
    "self_attn.q_proj": ("attention.wq", "q dim"),
    "self_attn.k_proj": ("attention.wk", "kv dim"),
    "self_attn.v_proj": ("attention.wv", "kv dim"),
    "self_attn.o_proj": ("attention.wo", "dim q"),
    "mlp.gate_proj": ("feed_forward.w1", "hidden dim"),
    "mlp.up_proj": ("feed_forward.w3", "hidden dim"),
    "mlp.down_proj": ("feed_forward.w2", "dim hidden"),
}
_META_NAMES = {EMBEDDING: "tok_embeddings", HEAD: "output", NORM: "norm", "model.layers": "layers"}
_META_NAMES |= {ours: theirs for ours, (theirs, _) in _LAYER.items()}
Read = Callable[[str], Tensor]  # a weight by its name: mapped from the file, and not yet read


def shapes(c: Config) -> dict[str, tuple[int, ...]]:
    """Every weight of a model, and its shape."""
    q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
    size = {"dim": c.dim, "hidden": c.hidden, "q": q, "kv": kv}
    layer = {name: tuple(size[a] for a in axes.split()) for name, (_, axes) in _LAYER.items()}
    if c.qkv_bias:
        layer |= {f"self_attn.{part}_proj.bias": (q if part == "q" else kv,) for part in "qkv"}
    if c.qk_norm:
        layer |= {f"self_attn.{part}_norm": (c.head_dim,) for part in "qk"}
    found: dict[str, tuple[int, ...]] = {EMBEDDING: (c.vocab, c.dim), NORM: (c.dim,)}
    if not c.tied:
        found[HEAD] = (c.vocab, c.dim)
    for index in range(c.layers):
        found |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return found


def parameters(config: Config) -> int:
    return sum(map(math.prod, shapes(config).values()))


def refuse_lfs_pointer(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(23)
    except OSError as error:
        raise BadInput(f"{path} cannot be read ({error.strerror})") from error
    if start == b"version https://git-lfs":
        raise BadInput(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


class Checkpoint:
    """A folder's weights, checked against its config before any is read."""

    def __init__(self, folder: Path, config: Config) -> None:
        self.config, self.meta, self.files = config, is_meta(folder), weight_files(folder)
        for path in self.files:
            if not path.is_file():
                pickled = any(folder.glob("pytorch_model*.bin"))
                fix = "pytorch_model.bin is not read" if pickled else "download the model again"
                raise BadInput(f"the checkpoint lacks {path} ({fix})")
            refuse_lfs_pointer(path)
        shards = [self._open(path) for path in self.files]
        stored = {name: weight for shard in shards for name, weight in shard.items()}
        embedding, head = (stored.get(self._stored_name(name)) for name in (EMBEDDING, HEAD))
        # As in transformers, a tied matrix may be stored under either name, and two that differ
        # are not tied. Meta's params.json does not say whether they are.
        self.tied = config.tied or (self.meta and head is None)
        if self.tied and head is not None and embedding is not None:
            self.tied = torch.equal(embedding, head)
        self.renamed = {EMBEDDING: HEAD} if self.tied and embedding is None else {}
        self.shapes = shapes(replace(config, tied=self.tied))
        for name in self.shapes:
            self._pieces(shards, name)
        if self._stored_name(f"model.layers.{config.layers}.input_layernorm") in stored:
            raise BadInput(f"{folder} has more layers than the {config.layers} in its config")
        unread = stored.keys() - map(self._stored_name, [*self.shapes, HEAD])
        if any(name.endswith(".bias") for name in unread):
            raise BadInput(f"{folder}: a model with biases other than Qwen2's is not supported")
        if names := sorted(name for name in unread if not name.endswith(("inv_freq", "freqs"))):
            note(f"the config has no use for {len(names)} stored weight(s), such as {names[0]}")
        self.dtype = self._pieces(shards, EMBEDDING)[0][0].dtype

    def reader(self) -> Read:
        """Map the files anew. Dropping the reader and its tensors unmaps them, so that the parts
        already copied do not stay in memory a second time."""
        shards = [self._open(path) for path in self.files]

        def read(name: str) -> Tensor:
            pieces, axis = self._pieces(shards, name)
            weight = pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)
            if self.meta and name.endswith(("q_proj", "k_proj")):
                # Meta's RoPE pairs neighbouring rows of a head. Ours pairs row i with i + D/2.
                pairs = weight.unflatten(0, (-1, self.config.head_dim // 2, 2))
                weight = pairs.transpose(1, 2).flatten(0, 2)
            return weight.detach()

        return read

    def _open(self, path: Path) -> dict[str, Any]:
        """A file's tensors, mapped but not yet read."""
        try:
            if self.meta:
                return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
            with safe_open(path, framework="pt") as file:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except pickle.UnpicklingError as error:
            reason = "holds more than tensors, and loading it could run code"
            raise BadInput(f"{path} {reason}; it was not loaded") from error
        except Exception as error:
            # The libraries pass on the system's refusal as text: ENOMEM, or Windows's error 1455.
            refused = re.search("(?i)cannot allocate memory|paging file|error 1455", str(error))
            if refused or isinstance(error, MemoryError):
                size = f"{path.stat().st_size / 1e9:.2f} GB"
                raise OutOfMemory(f"the system refused to map the {size} of {path}") from error
            reason = f"is damaged or cut off: download it again ({first_line(error)[:80]})"
            raise BadInput(f"{path} {reason}") from error

    def _stored_name(self, name: str) -> str:
        if self.meta:
            for ours, theirs in _META_NAMES.items():
                name = name.replace(ours, theirs)
        return name if name.endswith(".bias") else f"{name}.weight"

    def _pieces(self, shards: list[dict[str, Any]], name: str) -> tuple[list[Tensor], int]:
        """The parts of a weight, and the axis along which they join."""
        stored = self._stored_name(self.renamed.get(name, name))
        wanted, folder = self.shapes[name], self.files[0].parent
        pieces = [shard[stored] for shard in shards if isinstance(shard.get(stored), Tensor)]
        if not pieces:
            raise BadInput(f"the checkpoint in {folder} lacks {stored}, which its config calls for")
        if pieces[0].dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise BadInput(f"{stored} is {pieces[0].dtype}: quantised weights are not supported")
        if not self.meta or len(wanted) == 1:  # each of Meta's shards holds all the norms whole
            pieces = pieces[:1]
        for axis, size in enumerate(wanted):
            part = (*wanted[:axis], size / len(pieces), *wanted[axis + 1 :])
            if all(tuple(piece.shape) == part for piece in pieces):
                return pieces, axis
        found = f"{len(pieces)} x {tuple(pieces[0].shape)}".removeprefix("1 x ")
        hint = "; is a shard missing?" if self.meta else ""
        raise BadInput(f"{stored} in {folder} is {found}, but the config says {wanted}{hint}")
