"""The events of speculative decoding (extras/speculate.py), for recorder.py.

The pool cannot report these events, because it cannot tell a guessed token from any other.
"""

from dataclasses import dataclass

from paged_llama import paged
from paged_llama.base.units import counted
from paged_llama.model.tokenizer import Tokenizer
from paged_llama.tools.observer import Observer, name_blocks
from paged_llama.tools.replay.words import quoted, words_of


@dataclass(frozen=True)
class Draft:
    """A sequence's guesses in one step."""

    tokens: list[int]
    start: int  # the position of the first guess in the sequence
    table: list[int]  # the block table, including any blocks that were taken for the guesses


class GuessLog:
    """Adds an event when guesses are computed, and another when they have been checked."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.drafts: dict[paged.Sequence, Draft] = {}

    def on_step(self, observer: Observer) -> None:
        if observer.moment == "ended":
            for seq, draft in self.drafts.items():
                self._add_verdict(observer, seq, draft)
            self.drafts = {}
            return
        # Only a Speculator has `guesses`. Until they are checked, they are the end of seq.tokens.
        guesses: dict[paged.Sequence, list[int]] = getattr(observer.scheduler, "guesses", {})
        for seq, tokens in guesses.items():
            start = len(seq.tokens) - len(tokens)
            draft = Draft(list(tokens), start=start, table=list(seq.block_table))
            self.drafts[seq] = draft
            self._add_guessing(observer, seq, draft)

    def guessed_by(self, seq: paged.Sequence) -> list[int]:
        """The guesses that are in the cache, and not yet checked."""
        return self.drafts[seq].tokens if seq in self.drafts else []

    def _add_guessing(self, observer: Observer, seq: paged.Sequence, draft: Draft) -> None:
        log = observer.log
        written = draft.table[draft.start // observer.pool.block_size :]
        text = f"writes {counted(len(draft.tokens), 'guessed token')} in {name_blocks(written)}"
        log.add("guessed", seq, written, text)

        extra = draft.table[observer.pool.blocks_for(draft.start) :]
        if extra:
            text = f"takes {name_blocks(extra)} for its guesses"
            log.add_with_evictions("allocated", seq, extra, text)

    def _add_verdict(self, observer: Observer, seq: paged.Sequence, draft: Draft) -> None:
        # The sequence has grown by the accepted guesses, and by one more token after them.
        num_kept = len(seq.tokens) - draft.start - 1
        text = f"keeps {num_kept} of {counted(len(draft.tokens), 'guessed token')}"
        dropped = draft.tokens[num_kept:]
        # A guess is also dropped, though it is right, when it is the answer's last token.
        if dropped and dropped[0] != seq.tokens[-1]:
            is_running = seq.status is paged.Status.RUNNING
            returned = draft.table[len(seq.block_table) :] if is_running else []
            if returned:
                text += f" and gives back {name_blocks(returned)}"
            # One UTF-8 character may span four tokens, so decode that many.
            chosen = words_of(self.tokenizer, seq.tokens[-4:])[-1]
            guessed = words_of(self.tokenizer, draft.tokens)[num_kept]
            text += f": the model chose {quoted(chosen)}, not {quoted(guessed)}"
            observer.log.add("rejected", seq, returned, text)
        else:
            if dropped:
                text += ", and then its answer ends"
            kept_in = seq.block_table[draft.start // observer.pool.block_size :]
            observer.log.add("accepted", seq, kept_in, text)
