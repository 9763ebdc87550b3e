"""Speculation's events. The pool cannot report these, as it does not know a guess from a token."""

from dataclasses import dataclass

from paged_llama import paged
from paged_llama.base.units import counted
from paged_llama.model.tokenizer import Tokenizer
from paged_llama.tools.observer import Observer, listed
from paged_llama.tools.replay.words import quoted, words_of


@dataclass(frozen=True)
class Draft:
    """A sequence's guesses in one step."""

    tokens: list[int]
    start: int  # the first one's position
    table: list[int]  # the block table, with the blocks that they have needed


class GuessLog:
    """Adds an event when guesses are computed, and another when they have been checked."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.drafts: dict[paged.Sequence, Draft] = {}

    def look(self, observer: Observer) -> None:
        if observer.moment == "ended":
            for seq, draft in self.drafts.items():
                self._add_verdict(observer, seq, draft)
            self.drafts = {}
            return
        # Only a Speculator has guesses. They are the end of a sequence's tokens for now.
        guesses: dict[paged.Sequence, list[int]] = getattr(observer.scheduler, "guesses", {})
        for seq, tokens in guesses.items():
            draft = Draft(list(tokens), len(seq.tokens) - len(tokens), list(seq.block_table))
            self.drafts[seq] = draft
            self._add_guessing(observer, seq, draft)

    def guessed_by(self, seq: paged.Sequence) -> list[int]:
        """The guesses that are in the cache, and not yet checked."""
        return self.drafts[seq].tokens if seq in self.drafts else []

    def _add_guessing(self, observer: Observer, seq: paged.Sequence, draft: Draft) -> None:
        log = observer.log
        written = draft.table[draft.start // observer.pool.block_size :]
        text = f"writes {counted(len(draft.tokens), 'guessed token')} in {listed(written)}"
        log.add("guessed", seq, written, text)

        extra = draft.table[observer.pool.blocks_for(draft.start) :]
        if extra:
            log.add_taking("allocated", seq, extra, f"takes {listed(extra)} for its guesses")

    def _add_verdict(self, observer: Observer, seq: paged.Sequence, draft: Draft) -> None:
        # The model has chosen a token for each guess that it kept, and then one of its own.
        num_kept = len(seq.tokens) - draft.start - 1
        text = f"keeps {num_kept} of {counted(len(draft.tokens), 'guessed token')}"
        unkept = draft.tokens[num_kept:]
        if unkept and unkept[0] != seq.tokens[-1]:
            is_running = seq.status is paged.Status.RUNNING
            returned = draft.table[len(seq.block_table) :] if is_running else []
            if returned:
                text += f" and gives back {listed(returned)}"
            chosen = words_of(self.tokenizer, seq.tokens[-4:])[-1]  # a character may span four
            guessed = words_of(self.tokenizer, draft.tokens)[num_kept]
            text += f": the model chose {quoted(chosen)}, not {quoted(guessed)}"
            observer.log.add("rejected", seq, returned, text)
        else:
            if unkept:
                text += ", and then its answer ends"
            kept_in = seq.block_table[draft.start // observer.pool.block_size :]
            observer.log.add("accepted", seq, kept_in, text)
