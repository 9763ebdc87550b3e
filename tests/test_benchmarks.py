"""The CPU benchmarks still run, on the tiny model. No time is checked."""

import argparse
import sys

import pytest
from support import greedy, save_tiny_llama

from benchmarks import common, costs, laptop, pages, sharing, throughput


@pytest.fixture
def args(tiny):
    return argparse.Namespace(model=tiny, prompts=None, rounds=1)


def table_rows(text):
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]


def test_agreement_counts_the_tokens_that_the_model_would_choose(args, tiny):
    run = common.workload(args, 2)
    answers = [greedy(tiny, request.prompt, 5) for request in run.requests]
    assert throughput.agreement(run, answers) == 1
    answers[0][-1] += 1
    assert throughput.agreement(run, answers) == 0.9


@pytest.mark.slow
def test_the_race_goes_on_without_a_peer_that_fails(tmp_path, monkeypatch, capsys):
    model = save_tiny_llama(tmp_path / "model")
    (tmp_path / "llama_cpp.py").write_text("raise ImportError('no such build')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    flags = ["--model", model, "--requests", "2", "--rounds", "2", "--first-setting"]
    flags += ["--only", "llama.cpp-q8", "int8", "--plot", str(tmp_path / "rates.png")]
    monkeypatch.setattr(sys, "argv", ["throughput", *flags])
    throughput.main()
    out, err = capsys.readouterr()
    _, _, speed, _, _, agreement = table_rows(out)
    assert speed[0] == agreement[0] == "--quantization int8" and speed[-1] == "1.00x"
    assert 80 < float(agreement[-1].rstrip("%")) < 100
    assert "no such build" in err and err.count(" s  --quantization int8") == 2
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "rows"),
    [
        (costs.attention, 3),
        (laptop.sampling, 2),
        (pages.compressed, 2),
        (sharing.forks, 3),
        (sharing.prefix, 1),
        (sharing.swap, 5),
    ],
)
def test_a_part_prints_its_table(args, monkeypatch, capsys, part, rows):
    workload = common.workload

    def shorter(args, count, **options):
        run = workload(args, min(count, 2), **options)
        for request in run.requests:
            request.max_tokens = 8
        return run

    monkeypatch.setattr(common, "workload", shorter)
    part(args)
    header, _, *body = table_rows(capsys.readouterr().out)
    assert [len(row) for row in body] == [len(header)] * rows
