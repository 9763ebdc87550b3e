"""The second part of benchmarks.serve: many clients, some rude, and whether anything leaks."""

import argparse
import asyncio
import random
import re
from collections import Counter
from collections.abc import Iterator

from benchmarks import client, common
from benchmarks.client import CHAT, COMPLETIONS, http_request

CLIENTS = 32
BLOCKS = 64
STAGES = 8  # rows of the table
MALFORMED: list[object] = [
    b"{",
    b"[]",
    {"prompt": [2**40]},
    {"prompt": "Hi", "n": 0},
    {"prompt": "Hi", "top_p": "high"},
    {"prompt": [20] * 50_000},
    {"prompt": ""},
]
FEATURES: list[dict[str, object]] = [
    {},
    {"temperature": 0},
    {"n": 3},
    {"top_k": 5, "stop": ["e "]},
    {"presence_penalty": 1, "logit_bias": {"30": 2}},
]


def random_request(dice: random.Random, seed: int) -> tuple[str, dict[str, object]]:
    """A path and a body. Many prompts begin alike, so that the prefix cache is used too."""
    body: dict[str, object] = {"max_tokens": dice.randint(1, 16), "stream": dice.random() < 0.5}
    body |= dice.choice(FEATURES)
    if dice.random() < 0.5:
        return CHAT, body | {"messages": [{"role": "user", "content": f"Count from {seed}."}]}
    shared = common.random_tokens(16, seed % 8)
    body["prompt"] = shared + common.random_tokens(dice.randint(1, 16), seed)
    if dice.random() < 0.1:
        body |= {"echo": True, "logprobs": 2}
    return COMPLETIONS, body


async def hang_up(port: int, request: bytes, dice: random.Random) -> None:
    """In the middle of the body, at once, or a little later."""
    _, writer = await asyncio.open_connection(client.HOST, port)
    writer.write(request[:-5] if dice.random() < 0.1 else request)
    await asyncio.sleep(dice.choice([0, 0.05, 0.5, 1]))
    writer.close()


async def visit(port: int, seed: int) -> str:
    """How it ends. A third hang up, a tenth are malformed, and the rest wait for their answer."""
    dice = random.Random(seed)
    path, body = random_request(dice, seed)
    if seed % 3 == 0:
        endless = body | {"max_tokens": 2000, "ignore_eos": True, "stop": None}
        await hang_up(port, http_request(path, endless), dice)
        return "Abandoned"
    if dice.random() < 0.15:
        reply = await client.send(port, http_request(COMPLETIONS, dice.choice(MALFORMED)))
        return "Refused" if reply.status == 400 else "Wrong"
    reply = await client.send(port, http_request(path, body))
    finished = len(re.findall(rb'"finish_reason":"(stop|length)"', reply.data))
    return "Answered" if reply.status == 200 and finished == body.get("n", 1) else "Wrong"


async def visit_all(port: int, seeds: Iterator[int], endings: Counter[str]) -> None:
    async def one_client() -> None:
        for seed in seeds:
            ending = await visit(port, seed)
            endings[ending] += 1

    await asyncio.gather(*(one_client() for _ in range(CLIENTS)))


def metric(port: int, name: str) -> float:
    lines = client.fetch(port, "/metrics").data.decode().splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


def state_at_rest(server: client.Server) -> dict[str, object]:
    port = server.port
    for _ in range(2):  # each takes a step, after which the server has seen every hang-up
        client.fetch(port, COMPLETIONS, {"prompt": "Hi", "max_tokens": 1})
    requests = metric(port, "num_requests_running") + metric(port, "num_requests_waiting")
    return {
        "Preemptions": int(metric(port, "num_preemptions_total")),
        "Still there": int(requests),
        "Blocks held": round(metric(port, "kv_cache_usage_perc") * BLOCKS),
        "Resident memory": f"{server.process.memory_info().rss / 1e6:.1f} MB",
    }


def soak(args: argparse.Namespace) -> None:
    """Mixed requests from 32 clients, in a pool so small that they are preempted"""
    endings = Counter(dict.fromkeys(["Answered", "Abandoned", "Refused", "Wrong"], 0))
    rows = []
    with client.started(client.our_server(args, "--num-blocks", BLOCKS)) as server:
        for stage in range(1, STAGES + 1):
            seeds = range(endings.total(), args.visits * stage // STAGES)
            asyncio.run(visit_all(server.port, iter(seeds), endings))
            rows.append({"Requests": endings.total(), **endings, **state_at_rest(server)})
    common.print_table(list(rows[0]), [row.values() for row in rows])
