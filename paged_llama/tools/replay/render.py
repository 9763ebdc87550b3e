"""Makes one self-contained HTML file: the template in page/, with a recording in it as JSON."""

from dataclasses import asdict, replace
from pathlib import Path

import jinja2

from paged_llama.base.terminal import shorten
from paged_llama.base.units import counted
from paged_llama.cli import report
from paged_llama.run import Run
from paged_llama.tools.observer import request_name
from paged_llama.tools.replay.loops import WindowSize
from paged_llama.tools.replay.recorder import Frame, RecordedEvent, Recorder
from paged_llama.tools.replay.words import words_of

TEMPLATES = Path(__file__).parent / "page"


def render_page(run: Run, recorder: Recorder, window: WindowSize | None) -> str:
    recording = {
        "numBlocks": run.num_blocks,
        "blockSize": run.block_size,
        "maxSeqLen": run.max_seq_len,
        "slidingWindow": asdict(window) if window else None,
        "frames": [asdict(frame) for frame in frames_with_run_events(run, recorder)],
        "sequences": sequences_as_json(run, recorder),
        "queues": recorder.queues.as_json(),
        "blocks": [history.as_json() for history in recorder.blocks],
    }
    states = [state for seq in recorder.sequences.values() for _, state in seq.history.changes]

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,  # with `tojson`, this keeps a prompt from becoming markup
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("replay.html").render(
        recording=recording,
        header=report.header(run),
        has_guesses=any(state.guesses for state in states),
        has_pending_slots=any(state.pending for state in states),
    )


def frames_with_run_events(run: Run, recorder: Recorder) -> list[Frame]:
    """A copy of the frames, with any refusals added to the first and an early end to the last."""
    frames = [replace(frame, events=list(frame.events)) for frame in recorder.frames]
    queued = {seq.request for seq in recorder.sequences}
    for number, request in enumerate(run.requests):
        if request not in queued:
            text = f"Request {request_name(number)} was refused: {request.error}"
            frames[0].events.append(RecordedEvent("refused", seq=None, blocks=[], text=text))
    unanswered = [request for request in queued if not request.finished]
    if unanswered:
        text = f"The run ends here, with {counted(len(unanswered), 'request')} unanswered"
        frames[-1].events.append(RecordedEvent("stopped", seq=None, blocks=[], text=text))
    return frames


def sequences_as_json(run: Run, recorder: Recorder) -> list[dict[str, object]]:
    return [
        {
            "name": recorded.name,
            "request": seq.request.arrival,
            "prompt": shorten(seq.request.text, 200),
            "promptTokens": len(seq.request.prompt),
            "words": words_of(run.tokenizer, seq.tokens),
            "history": recorded.history.as_json(),
        }
        for seq, recorded in recorder.sequences.items()
    ]
