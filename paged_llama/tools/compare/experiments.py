"""The three experiments. Each runs every decoder, and reports as text, as JSON or as a plot.

Each decoder's results are stored as soon as it finishes, so that command.py can still show them
after Ctrl-C, or after a later decoder has run out of memory.
"""

from typing import TYPE_CHECKING, Any, Protocol

from paged_llama.base.errors import OutOfMemory
from paged_llama.base.units import counted, format_size
from paged_llama.run import Run
from paged_llama.tools.compare import rates, sweep, tables, traces
from paged_llama.tools.compare.decoders import Decoder
from paged_llama.tools.compare.traces import Metrics, Recording

if TYPE_CHECKING:  # matplotlib is slow to import, so only `as_figure` imports it
    from matplotlib.figure import Figure


class Experiment(Protocol):
    def measure(self, decoders: dict[str, Decoder]) -> None: ...

    def results(self) -> list[Metrics]:
        """The metrics of every finished measurement, in one flat list."""

    def as_json(self) -> dict[str, Any]: ...

    def as_text(self) -> str: ...

    def as_figure(self) -> "Figure": ...


def _record(name: str, decoder: Decoder, count: int | None = None) -> Recording:
    try:
        return traces.record(name, decoder, count)
    except OutOfMemory as error:
        raise OutOfMemory(f"{name}: {error}") from error


def _requests_and_memory(run: Run) -> str:
    return f"{counted(len(run.requests), 'request')} in {format_size(run.kv_memory)} of KV cache"


class AllAtOnce:
    """Each decoder is given all N requests at the start."""

    def __init__(self, run: Run, brief: bool) -> None:
        self.run = run
        self.brief = brief
        self.recordings: dict[str, Recording] = {}

    def measure(self, decoders: dict[str, Decoder]) -> None:
        for name, decoder in decoders.items():
            self.recordings[name] = _record(name, decoder)

    def results(self) -> list[Metrics]:
        return list(traces.summarize(self.recordings).values())

    def as_json(self) -> dict[str, Any]:
        return {"decoders": traces.summarize(self.recordings)}

    def as_text(self) -> str:
        decoders = traces.summarize(self.recordings)
        if not self.brief:
            return tables.by_metric(decoders)
        count = f"{len(self.run.requests):,}"
        return tables.by_decoder("Requests", {count: decoders}, tables.BRIEF)

    def as_figure(self) -> "Figure":
        from paged_llama.tools.compare import figures

        by_name = {name: recording.trace for name, recording in self.recordings.items()}
        return figures.all_at_once(_requests_and_memory(self.run), by_name)


class AtCounts:
    """--sweep: for each of several N, each decoder is given the first N requests at once."""

    def __init__(self, run: Run, counts: list[int]) -> None:
        self.run = run
        self.counts = sorted(set(counts))
        self.sweep: sweep.Sweep = {}

    def measure(self, decoders: dict[str, Decoder]) -> None:
        for count in self.counts:
            recordings = {}
            for name, decoder in decoders.items():
                recordings[name] = _record(name, decoder, count)
                # Update after each decoder, in case the next one does not finish.
                self.sweep[count] = traces.summarize(recordings)

    def results(self) -> list[Metrics]:
        return [metrics for decoders in self.sweep.values() for metrics in decoders.values()]

    def as_json(self) -> dict[str, Any]:
        points = [{"requests": count, "decoders": each} for count, each in self.sweep.items()]
        return {"decoders": {}, "sweep": points}

    def as_text(self) -> str:
        by_count = {f"{count:,}": decoders for count, decoders in self.sweep.items()}
        lines = [tables.by_decoder("Requests", by_count, tables.BRIEF)]
        limits = [limit.label for limit in sweep.limits(self.run, self.sweep).values()]
        if limits:
            lines.append(f"Memory: {'; '.join(limits)}")
        return "\n".join(lines)

    def as_figure(self) -> "Figure":
        from paged_llama.tools.compare import figures

        title = (
            f"{format_size(self.run.kv_memory)} of KV cache, a context of "
            f"{self.run.max_seq_len:,}, up to {self.run.options.max_new_tokens:,} new tokens"
        )
        return figures.sweep(title, self.sweep, sweep.limits(self.run, self.sweep))


class AtRates:
    """--rate: the requests arrive over time, at each of several rates."""

    def __init__(self, run: Run, request_rates: list[float]) -> None:
        self.run = run
        self.request_rates = sorted(set(request_rates))
        self.by_rate: dict[float, dict[str, Metrics]] = {}

    def measure(self, decoders: dict[str, Decoder]) -> None:
        # The decoders take turns at each rate, so a drift in the machine's speed affects all alike.
        for rate in self.request_rates:
            for name, decoder in decoders.items():
                metrics = rates.measure(decoder, rate)
                self.by_rate.setdefault(rate, {})[name] = metrics

    def results(self) -> list[Metrics]:
        return [metrics for decoders in self.by_rate.values() for metrics in decoders.values()]

    def as_json(self) -> dict[str, Any]:
        points = [{"rate": rate, "decoders": each} for rate, each in self.by_rate.items()]
        return {"decoders": {}, "rates": points}

    def as_text(self) -> str:
        by_rate = {f"{rate:g}": decoders for rate, decoders in self.by_rate.items()}
        return tables.by_decoder("Requests/s", by_rate, tables.LATENCY)

    def as_figure(self) -> "Figure":
        from paged_llama.tools.compare import figures

        return figures.rates(f"Latency under load: {_requests_and_memory(self.run)}", self.by_rate)
