"""Other engines on the benchmark's workload. Run by throughput.py, one process a measurement.

    python peers.py ENGINE SETTING JOB.json      prints {"seconds": ..., "answers": ...}

It imports nothing of ours, so the peers can live in an environment of their own.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Requests = list[tuple[list[int], int]]  # each one's prompt, and how many tokens to add
Engine = Callable[[Requests], list[list[int]]]


def transformers(setting: str, job: dict[str, Any]) -> Engine:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    model.generation_config.eos_token_id = None

    def run(requests: Requests) -> list[list[int]]:
        # `generate` pads a batch to its longest prompt, so batches of like prompts may do better.
        size = 8 if setting == "sorted batches of 8" else len(requests)
        order = sorted(range(len(requests)), key=lambda i: len(requests[i][0]))
        answers = {}
        for start in range(0, len(order), size):
            group = order[start : start + size]
            prompts, counts = zip(*(requests[i] for i in group), strict=True)
            width = max(map(len, prompts))
            ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
            how = {"max_new_tokens": max(counts), "do_sample": False, "pad_token_id": 0}
            out = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **how)
            for i, row, count in zip(group, out, counts, strict=True):
                answers[i] = row[width : width + count].tolist()
        return [answers[i] for i in range(len(requests))]

    return run


def openvino(setting: str, job: dict[str, Any], exact: bool = True) -> Engine:
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    folder = Path(job["scratch"], "openvino")
    if not (folder / "openvino_model.xml").exists():
        export = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
        how = ["--weight-format", "fp16", "--task", "text-generation-with-past"]
        subprocess.run([*export, "-m", job["model"], *how, folder], check=True, stdout=sys.stderr)
    properties: dict[str, Any] = {"INFERENCE_NUM_THREADS": job["threads"]}
    if exact:
        properties |= {"KV_CACHE_PRECISION": "f32", "INFERENCE_PRECISION_HINT": "f32"}
        properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0

    def greedy(count: int) -> Any:
        config = genai.GenerationConfig()
        config.max_new_tokens, config.ignore_eos = count, True
        return config

    def tensor(prompt: list[int]) -> Any:
        return ov.Tensor(np.array([prompt], np.int64))

    if setting == "stateful":  # no paging; one request at a time
        single = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **properties)
        return lambda requests: [
            single.generate(tensor(p), greedy(n)).tokens[0] for p, n in requests
        ]
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 3
    if setting == "prefix cache, 1024 tokens a step":
        scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = True, 1024
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def run(requests: Requests) -> list[list[int]]:
        results = pipeline.generate(
            [tensor(p) for p, _ in requests], [greedy(n) for _, n in requests]
        )
        return [result.m_generation_ids[0] for result in results]

    return run


def write_gguf(folder: Path, path: Path, bfloat16: bool) -> None:
    """The weights in llama.cpp's format. It is given token ids, so it needs no vocabulary."""
    import gguf
    import torch
    from safetensors.torch import load_file

    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in folder.glob("*.safetensors"):
        for name, weight in load_file(file).items():
            if "q_proj" in name or "k_proj" in name:  # its RoPE pairs neighbours, as Meta's does
                halves = weight.unflatten(0, (heads if "q_proj" in name else kv_heads, 2, -1))
                weight = halves.transpose(1, 2).flatten(0, 2)
            target = names.get_name(name, try_suffixes=(".weight",))
            if weight.dim() == 2 and bfloat16:
                raw = weight.bfloat16().view(torch.uint8).numpy()
                writer.add_tensor(target, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(
                    target, (weight.half() if weight.dim() == 2 else weight.float()).numpy()
                )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(setting: str, job: dict[str, Any]) -> Engine:
    import llama_cpp as lib
    import numpy as np

    path = Path(job["scratch"], f"{setting.split(',')[0]}.gguf")
    if not path.exists():
        write_gguf(Path(job["model"]), path, bfloat16=setting.startswith("bf16"))
    lib.llama_backend_init()
    model = lib.llama_model_load_from_file(bytes(path), lib.llama_model_default_params())
    vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
    total = sum(len(prompt) + count for prompt, count in job["requests"])
    params = lib.llama_context_default_params()
    params.n_ctx = params.n_batch = total + 256
    params.n_seq_max, params.kv_unified = len(job["requests"]), "split" not in setting
    if not params.kv_unified:
        params.n_ctx = params.n_seq_max * max(len(p) + n + 256 for p, n in job["requests"])
    params.n_threads = params.n_threads_batch = job["threads"]
    params.flash_attn_type = int("no flash" not in setting)
    context, batch = lib.llama_init_from_model(model, params), lib.llama_batch_init(total, 0, 1)

    def run(requests: Requests) -> list[list[int]]:
        lib.llama_memory_clear(lib.llama_get_memory(context), False)
        answers: list[list[int]] = [[] for _ in requests]
        new = {seq: prompt for seq, (prompt, _) in enumerate(requests)}
        while new:
            size, last = 0, {}
            for seq, ids in new.items():
                start = len(requests[seq][0]) + len(answers[seq]) - len(ids)
                for i, token in enumerate(ids):
                    batch.token[size], batch.pos[size] = token, start + i
                    batch.n_seq_id[size], batch.seq_id[size][0] = 1, seq
                    batch.logits[size], last[seq] = i == len(ids) - 1, size
                    size += 1
            batch.n_tokens = size
            if lib.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
            new = {}
            for seq, row in last.items():
                logits = np.ctypeslib.as_array(lib.llama_get_logits_ith(context, row), (vocab,))
                answers[seq].append(int(logits.argmax()))
                if len(answers[seq]) < requests[seq][1]:
                    new[seq] = answers[seq][-1:]
                else:
                    lib.llama_memory_seq_rm(lib.llama_get_memory(context), seq, -1, -1)
        return answers

    return run


def main() -> None:
    name, setting, file = sys.argv[1:]
    job = json.loads(Path(file).read_text())
    engine = {
        "transformers": transformers,
        "openvino": openvino,
        "openvino-default": lambda setting, job: openvino(setting, job, exact=False),
        "llama.cpp": llama_cpp,
    }[name](setting, job)
    engine([([7] * 8, 4)])  # warm up
    began = time.perf_counter()
    answers = engine(job["requests"])
    print(json.dumps({"seconds": time.perf_counter() - began, "answers": answers}))


if __name__ == "__main__":
    main()
