"""Records a run as a list of frames, for render.py to put into the page.

A frame is one position of the page's slider. The state of each sequence, block and queue is stored
only when it changes, so that the file grows with the number of tokens and not with the pool.
page/scripts/recording.js reads the three State tuples by position, so field order matters.
"""

from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from paged_llama import paged
from paged_llama.base.units import counted
from paged_llama.model.tokenizer import Tokenizer
from paged_llama.tools.observer import Moment, Observer
from paged_llama.tools.replay.guesses import GuessLog
from paged_llama.tools.replay.words import words_of

MAX_WAITING_RECORDED = 12  # the page shows only the front of the queue


class SequenceState(NamedTuple):
    status: str  # waiting, running, preempted or finished
    tokens: int  # its length
    computed: int  # tokens in the KV cache
    written: int  # tokens that the latest step computed
    pending: int  # tokens that a later prefill chunk will compute
    table_length: int
    guesses: list[str]  # the text of each speculative token that is not yet checked


class BlockState(NamedTuple):
    """The observer's HeldBlock, with each sequence given by its index in the recording."""

    filled: int
    pending: int
    writer: int  # a sequence whose tokens it holds, or last held
    logical: int
    holders: list[int]


class QueueState(NamedTuple):
    running: list[int]
    waiting: list[int]
    num_waiting: int


State = TypeVar("State", bound=tuple[object, ...])  # SequenceState, BlockState or QueueState


class History(Generic[State]):
    """One thing's state over time, as a (frame number, state) pair for each change."""

    def __init__(self) -> None:
        self.changes: list[tuple[int, State]] = []

    @property
    def latest(self) -> State:
        return self.changes[-1][1]

    def set(self, frame: int, state: State) -> None:
        if not self.changes or state != self.latest:
            self.changes.append((frame, state))

    def as_json(self) -> list[list[object]]:
        return [[frame, *state] for frame, state in self.changes]


@dataclass
class RecordedSequence:
    index: int
    name: str
    history: History[SequenceState] = field(default_factory=History)


@dataclass(frozen=True)
class RecordedEvent:
    kind: str
    seq: int | None  # the sequence's index, or None for an event of the whole run
    blocks: list[int]
    text: str


@dataclass(frozen=True)
class Frame:
    step: int
    moment: Moment
    work: str  # such as "Decode: 2 sequences, 1 token each."
    events: list[RecordedEvent]


class Recorder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.guess_log = GuessLog(tokenizer)
        self.frames: list[Frame] = []
        self.sequences: dict[paged.Sequence, RecordedSequence] = {}
        self.blocks: list[History[BlockState]] = []  # by block number, up to the highest used
        self.queues: History[QueueState] = History()
        self.previously_held: set[int] = set()  # the blocks that were held in the last frame

    def on_step(self, observer: Observer) -> None:
        self.guess_log.on_step(observer)
        if observer.moment == "ended" and not observer.log.events:
            return  # the pool has not changed since this step's "computed" frame
        frame = len(self.frames)
        self.record_sequences(frame, observer)
        self.record_blocks(frame, observer)
        self.record_queues(frame, observer.scheduler)
        # Append the Frame last, so that after Ctrl-C the page never shows a half-recorded one.
        work = self.describe_work(observer) if observer.moment == "computed" else ""
        events = [
            RecordedEvent(event.kind, self.index(event.seq), event.blocks, event.text)
            for event in observer.log.events
        ]
        self.frames.append(Frame(observer.step, observer.moment, work, events))

    def index(self, seq: paged.Sequence) -> int:
        return self.sequences[seq].index

    def record_sequences(self, frame: int, observer: Observer) -> None:
        if observer.moment == "start":
            changed = sorted(observer.scheduler.waiting, key=lambda seq: seq.request.arrival)
        else:  # a waiting or finished sequence can change only if an event names it
            changed = [event.seq for event in observer.log.events] + observer.scheduler.running
        for seq in changed:
            if seq not in self.sequences:
                self.sequences[seq] = RecordedSequence(len(self.sequences), observer.log.name(seq))
            self.sequences[seq].history.set(frame, self.state_of(seq, observer))

    def state_of(self, seq: paged.Sequence, observer: Observer) -> SequenceState:
        status = seq.status.name.lower()
        if status == "waiting" and observer.moment != "start":
            status = "preempted"
        return SequenceState(
            status=status,
            tokens=len(seq.tokens),
            computed=observer.num_computed(seq),
            written=observer.written.get(seq, 0),
            pending=observer.pending.get(seq, 0),
            table_length=len(seq.block_table),
            guesses=words_of(self.tokenizer, self.guess_log.guessed_by(seq)),
        )

    def record_blocks(self, frame: int, observer: Observer) -> None:
        while len(self.blocks) < observer.pool.high_water_mark:
            self.blocks.append(History())
        held = observer.held_blocks()
        for number, block in held.items():
            holders = [self.index(seq) for seq in block.holders]
            state = BlockState(
                filled=block.filled,
                pending=block.pending,
                writer=holders[0],
                logical=block.logical,
                holders=holders,
            )
            self.blocks[number].set(frame, state)
        for number in self.previously_held - held.keys():
            # A block that has just been freed shows its tokens only if it is in the prefix cache.
            last = self.blocks[number].latest
            filled = last.filled if number in observer.pool.hash_of else 0
            self.blocks[number].set(frame, last._replace(filled=filled, pending=0, holders=[]))
        self.previously_held = set(held)

    def record_queues(self, frame: int, scheduler: paged.Scheduler) -> None:
        running = [self.index(seq) for seq in scheduler.running]
        waiting = [self.index(seq) for seq in islice(scheduler.waiting, MAX_WAITING_RECORDED)]
        self.queues.set(frame, QueueState(running, waiting, len(scheduler.waiting)))

    def describe_work(self, observer: Observer) -> str:
        """A sentence that counts the step's prefill tokens, decode tokens and guesses.

        A sequence decodes if it computes only its answer's newest token. All else is prefill.
        """
        decoded = 0
        prefilled = 0
        guessed = 0
        for seq, count in observer.written.items():
            num_guesses = len(self.guess_log.guessed_by(seq))
            guessed += num_guesses
            has_answer = len(seq.tokens) > len(seq.request.prompt)
            if has_answer and count - num_guesses == 1 and not observer.pending[seq]:
                decoded += 1
            else:
                prefilled += count - num_guesses

        if not prefilled:
            text = f"Decode: {counted(decoded, 'sequence')}, 1 token each."
        elif decoded:
            text = f"Prefill: {counted(prefilled, 'token')}. Decode: {counted(decoded, 'token')}."
        else:
            sequences = counted(len(observer.written), "sequence")
            text = f"Prefill: {counted(prefilled, 'token')} of {sequences}."
        return f"{text} Guesses: {guessed:,}." if guessed else text
