# /// script
# requires-python = ">=3.10"
# dependencies = ["torch", "transformers>=5.20,<6"]
# ///
"""Llama 3 batch decoding with PagedAttention, in a file that needs no other.

    pip install torch "transformers>=5.20,<6"
    python llama3-minimal.py 8                      # or, with no install: uv run ...
    python llama3-minimal.py 8 --block-size 8192    # no paging: one block holds a whole request

To choose the next token, attention reads a key and a value for every earlier token.
They are kept in the KV cache, one slot to a token. Nobody knows how long an answer will
be, and if each request reserves 8,192 slots, few fit. So the cache is a pool of small
blocks. A sequence takes another when its last is full, and lists them in a block table:

    tokens, 4 to a block  | The sky is blue | because air bends the | short _ _ _ |
    block table           [        7,                   3,                 9      ]

Counting from 0, "bends" is at position 6: table entry 1, which is block 3, at offset 2.

Only a sequence's last block has empty slots, so each wastes less than one block, and
many more sequences fit. That buys throughput: a step spends much of its time reading the
weights from memory, and one reading serves the whole batch.

A token is *new* until its key and value are in the cache. At first that is a whole prompt
(prefill), and then one token in each step (decode). A step runs the model on the new tokens
of all sequences at once, laid end to end, so there is no batch axis.
Shapes: T new tokens in a step, H query heads, G key/value heads, D head size.
"""

import argparse
import io
import json
import logging
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, cycle, islice
from pathlib import Path

import torch
import transformers  # only reads the model's files: all the arithmetic is below
from torch import Tensor
from transformers import LlamaForCausalLM as Model
from transformers import PreTrainedTokenizerBase as Tokenizer

# ---- Llama 3 -------------------------------------------------------------------------

# attend(layer, q, k, v) gives (T, H, D). It is KVCache.attend, with the step's batch filled in.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)
    return weight * (x * scale).type_as(x)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)  # each pair (a, b) rotates by an angle set by its position
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def forward(model: Model, ids: Tensor, positions: Tensor, last: Tensor, attend: Attend) -> Tensor:
    """A row of logits for each sequence. `last` has the index of each one's final token."""
    llama = model.model
    eps = model.config.rms_norm_eps
    heads_shape = (len(ids), -1, model.config.head_dim)
    x = llama.embed_tokens.weight[ids]  # (T, dim)
    radians_per_position = llama.rotary_emb.inv_freq  # (D/2,)
    angles = positions[:, None, None] * radians_per_position  # (T, 1, D/2)
    cos, sin = angles.cos().type_as(x), angles.sin().type_as(x)
    for index, layer in enumerate(llama.layers):
        h = rms_norm(x, layer.input_layernorm.weight, eps)
        q = (h @ layer.self_attn.q_proj.weight.T).view(heads_shape)  # (T, H, D)
        k = (h @ layer.self_attn.k_proj.weight.T).view(heads_shape)  # (T, G, D)
        v = (h @ layer.self_attn.v_proj.weight.T).view(heads_shape)  # (T, G, D)
        attended = attend(index, rope(q, cos, sin), rope(k, cos, sin), v)
        x = x + attended.flatten(1) @ layer.self_attn.o_proj.weight.T
        h = rms_norm(x, layer.post_attention_layernorm.weight, eps)
        gate = torch.nn.functional.silu(h @ layer.mlp.gate_proj.weight.T)
        x = x + (gate * (h @ layer.mlp.up_proj.weight.T)) @ layer.mlp.down_proj.weight.T
    return torch.matmul(rms_norm(x[last], llama.norm.weight, eps), model.lm_head.weight.T)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q.k / sqrt(D)).v within one sequence. The queries are its last tokens."""
    group = q.shape[1] // k.shape[1]  # this many query heads share a key/value head
    positions = torch.arange(len(k), device=q.device)
    q_positions = positions[-len(q) :]  # with 1 query and 6 keys, that is [5]
    k = k.repeat_interleave(group, dim=1).transpose(0, 1)  # (H, keys, D)
    v = v.repeat_interleave(group, dim=1).transpose(0, 1)
    out = torch.empty_like(q)  # (queries, H, D)
    for start in range(0, len(q), 128):  # or a long prompt's scores would fill the memory
        rows = slice(start, start + 128)
        scores = q[rows].transpose(0, 1) @ k.mT / math.sqrt(q.shape[-1])  # (H, rows, keys)
        is_later = positions > q_positions[rows, None]  # no token sees those after it
        weights = scores.masked_fill(is_later, -math.inf).softmax(-1)
        out[rows] = (weights @ v).transpose(0, 1)
    return out


# ---- 1. Paging: where a token's key and value are kept -------------------------------


class Sequence:
    """A prompt and its answer so far."""

    def __init__(self, question: str, prompt: list[int], max_new_tokens: int) -> None:
        self.question = question
        self.prompt = prompt  # the question as tokens
        self.tokens = list(prompt)  # the answer is appended
        self.max_length = len(prompt) + max_new_tokens
        self.block_table: list[int] = []  # the blocks that hold its tokens, in order
        self.num_computed = 0  # how many tokens have their keys and values in the cache


class BlockPool:
    """Hands out blocks, which are only numbers: 7 is block 7 in every layer."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.free = deque(range(num_blocks))

    def allocate(self, seq: Sequence) -> bool:
        """Give each of seq's tokens a slot, or else change nothing and return False."""
        missing = math.ceil(len(seq.tokens) / self.block_size) - len(seq.block_table)
        if missing > len(self.free):
            return False
        for _ in range(missing):
            seq.block_table.append(self.free.popleft())  # any free block would do
        return True

    def release(self, seq: Sequence) -> None:
        self.free.extendleft(seq.block_table)  # they are the next to be taken
        seq.block_table = []
        seq.num_computed = 0


def translate(block_table: list[int], position: int, block_size: int) -> tuple[int, int]:
    """A token's slot. With blocks of 16, position 37 is at (block_table[2], 5)."""
    logical, offset = divmod(position, block_size)
    return block_table[logical], offset


class Batch:
    """A step's input as tensors.

    Say that one sequence brings a prompt of 3 tokens (prefill), and another its 6th token
    (decode). Then positions are [0, 1, 2, 5], q_lens [3, 1], k_lens [3, 6] and last [2, 3].
    """

    def __init__(self, seqs: list[Sequence], block_size: int, device: torch.device) -> None:
        ints = partial(torch.tensor, dtype=torch.int32, device=device)
        # For each of the T new tokens: its id, position, and slot in the cache.
        new = [(seq, p) for seq in seqs for p in range(seq.num_computed, len(seq.tokens))]
        self.ids = ints([seq.tokens[p] for seq, p in new])
        self.positions = ints([p for _, p in new])
        slots = [translate(seq.block_table, p, block_size) for seq, p in new]
        self.blocks, self.offsets = ints(slots).unbind(1)
        # For each sequence: its queries (the new tokens), its keys (all), and its table.
        self.q_lens = [len(seq.tokens) - seq.num_computed for seq in seqs]
        self.k_lens = [len(seq.tokens) for seq in seqs]
        width = max(len(seq.block_table) for seq in seqs)
        padded = [seq.block_table + [0] * (width - len(seq.block_table)) for seq in seqs]
        self.block_tables = ints(padded)  # the padding is never read
        # Cumulative lengths, under flash-attn's names: [3, 1] gives [0, 3, 4].
        self.cu_seqlens_q = ints([0, *accumulate(self.q_lens)])
        self.cu_seqlens_k = ints([0, *accumulate(self.k_lens)])  # only for flash_attention
        self.last = self.cu_seqlens_q[1:] - 1


def torch_attention(q: Tensor, k_pool: Tensor, v_pool: Tensor, batch: Batch) -> Tensor:
    """Copy each sequence's keys and values out of its blocks, then attend as usual."""
    block_size = k_pool.shape[1]  # a pool is (blocks, block_size, G, D)
    out = []
    for index, query in enumerate(q.split(batch.q_lens)):  # one sequence at a time
        # This is `translate`, for all the sequence's tokens at once.
        positions = torch.arange(batch.k_lens[index], device=q.device)
        blocks = batch.block_tables[index, positions // block_size]
        offsets = positions % block_size
        k = k_pool[blocks, offsets]  # (keys, G, D)
        v = v_pool[blocks, offsets]
        out.append(causal_attention(query, k, v))
    return torch.cat(out)  # (T, H, D)


class KVCache:
    """The memory behind the block numbers: per layer, a key pool and a value pool."""

    def __init__(self, model: Model, num_blocks: int, block_size: int) -> None:
        c = model.config
        shape = c.num_hidden_layers, num_blocks, block_size, c.num_key_value_heads, c.head_dim
        self.keys = torch.empty(shape, dtype=model.dtype, device=model.device)
        self.values = torch.empty_like(self.keys)
        self.attention = torch_attention  # on a GPU, `main` may put flash_attention here

    def attend(self, batch: Batch, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Write all the new keys and values. Then each query attends to its sequence."""
        self.keys[layer, batch.blocks, batch.offsets] = k
        self.values[layer, batch.blocks, batch.offsets] = v
        return self.attention(q, self.keys[layer], self.values[layer], batch)


# ---- 2. Scheduling: who runs in the next step ----------------------------------------

MAX_BATCH_TOKENS = 1024  # once a step has so many new tokens, no more prompts join it


@dataclass
class Stats:
    steps: int = 0
    preemptions: int = 0
    peak_running: int = 0
    held_slots: int = 0  # in blocks taken from the pool, summed over the steps
    empty_slots: int = 0  # those of them that hold no token


class Scheduler:
    """First come, first served, with a new batch at every step: continuous batching."""

    def __init__(self, blocks: BlockPool, seqs: list[Sequence]) -> None:
        self.blocks = blocks
        self.waiting = deque(seqs)  # these hold no blocks
        self.running: list[Sequence] = []  # oldest first
        self.stats = Stats()

    def schedule(self) -> list[Sequence]:
        """Give the running sequences slots, oldest first. Then start others."""
        unserved = deque(self.running)
        while unserved:
            has_slots = self.blocks.allocate(unserved[0])
            if has_slots:
                unserved.popleft()
            else:  # the pool has run out: preempt the youngest, perhaps this one, and retry
                self.preempt(unserved.pop())
        new_tokens = len(self.running)  # each running sequence has one new token
        while self.waiting and new_tokens < MAX_BATCH_TOKENS:
            seq = self.waiting[0]
            has_slots = self.blocks.allocate(seq)
            if not has_slots:
                break
            self.running.append(self.waiting.popleft())
            new_tokens += len(seq.tokens) - seq.num_computed
        self.measure()
        return list(self.running)

    def preempt(self, seq: Sequence) -> None:
        """Take seq's blocks away. It keeps its tokens, and will recompute their keys and values."""
        self.stop(seq)
        self.waiting.appendleft(seq)
        self.stats.preemptions += 1

    def stop(self, seq: Sequence) -> None:
        self.running.remove(seq)
        self.blocks.release(seq)

    def measure(self) -> None:
        """Count the waste: the empty slots at the end of each table."""
        pool = self.blocks
        self.stats.steps += 1
        self.stats.peak_running = max(self.stats.peak_running, len(self.running))
        self.stats.held_slots += (pool.num_blocks - len(pool.free)) * pool.block_size
        for seq in self.running:
            self.stats.empty_slots += len(seq.block_table) * pool.block_size - len(seq.tokens)


@torch.inference_mode()  # no gradients will be needed
def decode(
    model: Model, scheduler: Scheduler, cache: KVCache, stop_tokens: set[int]
) -> Iterator[Sequence]:
    """Take steps until every sequence is finished, and yield each one when it ends."""
    while scheduler.waiting or scheduler.running:
        seqs = scheduler.schedule()  # 1. choose the batch, and give its tokens slots
        batch = Batch(seqs, scheduler.blocks.block_size, model.device)
        attend = partial(cache.attend, batch)  # 2. run the model, which fills those slots
        logits = forward(model, batch.ids, batch.positions, batch.last, attend)
        next_tokens = logits.argmax(-1).tolist()  # 3. take the likeliest next tokens
        for seq, token in zip(seqs, next_tokens, strict=True):
            seq.num_computed = len(seq.tokens)
            seq.tokens.append(token)  # it has no key or value yet: the next step's new token
            if token in stop_tokens or len(seq.tokens) >= seq.max_length:
                yield seq  # finished: the caller prints it
                scheduler.stop(seq)


# ---- On a GPU. The lesson ends here: the rest is GPU support, loading and printing. --

CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
DEVICE = "cuda" if CAPABILITY >= (7, 5) else "cpu"  # torch has no code for cards before the T4
DTYPE = torch.bfloat16 if CAPABILITY >= (8, 0) else torch.float32
HAS_FLASH = CAPABILITY >= (8, 0) and torch.__version__ >= "2.13"  # compared as versions
if HAS_FLASH:
    from torch.nn.attention.varlen import varlen_attn


def flash_attention(q: Tensor, k_pool: Tensor, v_pool: Tensor, batch: Batch) -> Tensor:
    """torch_attention with no copies: flash-attn's kernel follows the tables itself."""
    # A lone new token has no later ones to hide. Told so, the kernel loads each key once
    # for all the query heads that share it.
    decoding = max(batch.q_lens) == 1
    out = varlen_attn(
        q,
        k_pool,
        v_pool,
        batch.cu_seqlens_q,
        batch.cu_seqlens_k,
        max_q=max(batch.q_lens),
        max_k=max(batch.k_lens),
        seqused_k=batch.cu_seqlens_k.diff(),
        block_table=batch.block_tables,
        window_size=(-1, -1) if decoding else (-1, 0),  # keys seen (before, after); -1 is all
        enable_gqa=True,  # G may be less than H
        num_splits=1,  # or sequences get mixed up: github.com/pytorch/pytorch/issues/194167
    )
    assert isinstance(out, Tensor)
    return out


# ---- Running it ----------------------------------------------------------------------


def read_model(name: str, offline: bool) -> tuple[Model, Tokenizer]:
    how = {"local_files_only": offline, "trust_remote_code": False}
    c = transformers.AutoConfig.from_pretrained(name, **how)
    extras = [getattr(c, x, None) for x in ("attention_bias", "mlp_bias", "quantization_config")]
    is_plain = c.model_type == "llama" and c.hidden_act == "silu" and not any(extras)
    if not is_plain or c.rope_parameters["rope_type"] not in ("default", "llama3"):
        raise ValueError("it is not a plain Llama 3 or SmolLM2")
    # Where a tokenizer's file or a weight is missing, transformers makes one up.
    transformers.utils.cached_file(name, "tokenizer.json", local_files_only=offline)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **how)
    how |= {"use_kernels": False, "output_loading_info": True}  # kernels are code to download
    model, report = Model.from_pretrained(name, dtype=DTYPE, attn_implementation="eager", **how)
    if report["missing_keys"]:
        raise ValueError(f"its weights lack {min(report['missing_keys'])}")
    return model.to(DEVICE), tokenizer


def load(name: str) -> tuple[Model, Tokenizer]:
    """A model from a folder or from Hugging Face. Once it is cached, no network is used."""
    is_path = Path(name).exists() or name.startswith((".", "/"))
    if is_path and not Path(name, "config.json").exists():
        raise ValueError("it is not a folder with a config.json, as in Hugging Face's format")
    for library in "transformers", "huggingface_hub":
        logging.getLogger(library).setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    try:
        return read_model(name, offline=True)
    except OSError:
        transformers.logging.enable_progress_bar()
        return read_model(name, offline=False)


def find_stop_tokens(model: Model, tokenizer: Tokenizer) -> set[int]:
    """Every token that ends an answer. A fine-tune may name its own in only one place."""
    added = tokenizer.get_added_vocab()
    names = "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>"
    stop_tokens = {added[name] for name in names if name in added}
    for source in model.config, model.generation_config, tokenizer:
        ids = source.eos_token_id  # a number, a list or None
        stop_tokens.update([ids] if isinstance(ids, int) else ids or [])
    return stop_tokens


def encode(tokenizer: Tokenizer, question: str) -> list[int]:
    """A question in the model's chat format. Text such as <|eot_id|> in it stays text."""
    if not tokenizer.chat_template:  # a base model, which continues the text
        return list(tokenizer.encode(question, split_special_tokens=True))
    chat = [{"role": "user", "content": question}]
    how = {"add_generation_prompt": True, "sanitize_control_tokens": True}
    return list(tokenizer.apply_chat_template(chat, **how)["input_ids"])


def default_questions() -> list[str]:
    """The first question of each chat in the ShareGPT file beside this one, if there is one."""
    file = Path(__file__).with_name("sharegpt-filtered.json")
    questions = []
    for chat in json.loads(file.read_bytes()) if file.exists() else []:
        asked = [t["value"] for t in chat["conversations"] if t["from"] in ("human", "user")]
        if asked and asked[0].strip():
            questions.append(asked[0])
    return questions or ["Why is the sky blue?", "What is a computer virus?", "How do I make tea?"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Answer N requests from a paged KV cache.")
    parser.add_argument("requests", metavar="N", type=int, nargs="?")
    parser.add_argument("--prompt", action="append", default=[], help="may be repeated")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--block-size", type=int, default=256 if HAS_FLASH else 16)
    kv_gb = 3 if torch.float32 == DTYPE else 1.5  # the same number of tokens either way
    parser.add_argument("--kv-gb", type=float, default=kv_gb, help="memory for the KV cache")
    args = parser.parse_args()
    if args.requests is None:
        args.requests = len(args.prompt) or 4
    for number in args.requests, args.max_new_tokens, args.block_size, args.kv_gb:
        if not 0 < number < math.inf:
            sys.exit(f"error: N, --max-new-tokens and the sizes must be above 0, not {number}")
    if not all(text.strip() for text in args.prompt):
        sys.exit("error: --prompt is empty")
    return args


def make_sequences(args: argparse.Namespace, tokenizer: Tokenizer, context: int) -> list[Sequence]:
    seqs = []
    for question in islice(cycle(args.prompt or default_questions()), args.requests):
        seq = Sequence(question, encode(tokenizer, question), args.max_new_tokens)
        if seq.max_length <= context:
            seqs.append(seq)
        else:
            needs = f"{question[:30]!r} and --max-new-tokens make {seq.max_length:,} tokens"
            print(f"error: {needs}, over the model's {context:,}", file=sys.stderr)
    return seqs


def main() -> int:
    args = parse_arguments()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack an answer's alphabet
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    try:
        model, tokenizer = load(args.model)
        c = model.config
        seqs = make_sequences(args, tokenizer, c.max_position_embeddings)
        # A key and a value in every layer: 46,080 bytes for the default model.
        slot_bytes = 2 * c.num_hidden_layers * c.num_key_value_heads * c.head_dim * DTYPE.itemsize
        num_blocks = int(args.kv_gb * 1e9) // (args.block_size * slot_bytes)
        cache = KVCache(model, num_blocks, args.block_size)
    except Exception as error:  # the libraries raise many kinds, some with pages of advice
        cause = str(error).strip().partition("\n")[0]
        sys.exit(f"error: cannot run {args.model}: {cause}")
    if not seqs:
        return 1
    if max(seq.max_length for seq in seqs) > num_blocks * args.block_size:
        sys.exit("error: a request is larger than the whole pool: raise --kv-gb")
    if HAS_FLASH and args.block_size % 256 == 0:
        cache.attention = flash_attention
        print("flash-attn's blocks hold at least 256 tokens. --block-size 16 wastes far less.")

    scheduler = Scheduler(BlockPool(num_blocks, args.block_size), seqs)
    began = time.perf_counter()
    for seq in decode(model, scheduler, cache, find_stop_tokens(model, tokenizer)):
        answer = tokenizer.decode(seq.tokens[len(seq.prompt) :], skip_special_tokens=True)
        print(f"{seq.question[:72]!r}\n{answer}\nblock table: {seq.block_table}\n{'-' * 80}")
    seconds = time.perf_counter() - began

    stats = scheduler.stats
    tokens = sum(len(seq.tokens) - len(seq.prompt) for seq in seqs)
    # Fragmented memory is set aside in a block, but holds no token.
    empty_mb = stats.empty_slots / stats.steps * slot_bytes / 1e6  # in the average step
    held_mb = stats.held_slots / stats.steps * slot_bytes / 1e6
    print(
        f"Answered: {len(seqs):,} of {args.requests:,} requests, "
        f"{stats.peak_running:,} at once, {stats.preemptions:,} preemptions\n"
        f"Throughput: {tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:,.0f} tokens/s\n"
        f"Fragmented Memory: {empty_mb:.2f} MB ({empty_mb / held_mb:.1%}) of the {held_mb:.2f} MB "
        f"set aside, {empty_mb / 1000 / args.kv_gb:.1%} of the {args.kv_gb:.3g} GB budget"
    )
    return 0 if len(seqs) == args.requests else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:  # the finished answers are already printed
        sys.exit(130)
