"""Reading a file of prompts."""

from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.base.units import counted
from paged_llama.prompts import totals
from paged_llama.prompts.cells import record_of_row
from paged_llama.prompts.fields import Record, field_name, fields_of
from paged_llama.prompts.formats import Expected, Source, open_records
from paged_llama.prompts.records import (
    LIMIT_FIELDS,
    PROMPT_FIELDS,
    Prompt,
    parse_record,
    request_fields,
)

# Settings of a saved request that the command line decides instead.
UNUSED_SETTINGS = {"temperature", "top_p", "top_k", "n", "stop", "tools", "choices", "options"}
LONGEST_LABEL = 3  # words, as in "Total of all"
SENTENCE_ENDS = (".", "?", "!", "。", "？", "！")


def read_prompts(
    path: str, count: int, field: str | None = None, quiet: bool = False
) -> list[Prompt]:
    """The first `count` prompts of a file. Unless `quiet`, a note says when it has more.

    `field` is the user's choice of the key or column that holds the prompt.
    """
    names = [field_name(field)] if field else PROMPT_FIELDS
    with open_records(path, Expected(names, may_be_text=not field)) as source:
        reader = _PromptReader(source, field)
        reader.read(count)

    name = source.file.name
    if count > 0 and not reader.prompts:
        cause = "every record is empty or has no human turn" if reader.skipped else "it is empty"
        raise BadInput(f"{name} has no prompts: {cause}; add one, or name another file")
    if reader.skipped:
        note(f"{name}: skipped {counted(reader.skipped, 'record')} with no text or human turn")
    if reader.unused_settings:
        settings = ", ".join(sorted(reader.unused_settings))
        note(f"{name}: these fields have no effect here: {settings}")
    if reader.found > count and not quiet:
        total = f"its {reader.found:,} prompts" if source.file.is_small else "its prompts"
        note(f"{name}: using the first {count:,} of {total}; ask for more requests to use more")
    return reader.prompts


class _PromptReader:
    """One pass over a file, and what it found."""

    def __init__(self, source: Source, field: str | None) -> None:
        self.source = source
        self.field = field
        self.prompts: list[Prompt] = []
        self.found = 0  # prompts, with those beyond the number asked for
        self.skipped = 0
        self.unused_settings: set[str] = set()
        self.rows: list[totals.Row] = []  # if the file is a table
        self.text_on_line: dict[int, str] = {}  # the prompt of each of those rows

    def read(self, count: int) -> None:
        """Keep `count` prompts. A small file is checked to its end, and a large one is not."""
        for number, record in enumerate(self.source.records, 1):
            try:
                prompt = self._parse(record)
            except BadInput as error:
                where = f"{self.source.file.name}, line {record.line}, record {number}"
                raise BadInput(f"{where}: {error}", field=error.field) from None
            if prompt is None:
                self.skipped += 1
                continue
            self.found += 1
            if self.found <= count:
                self.prompts.append(prompt)
                self.unused_settings |= UNUSED_SETTINGS & request_fields(record.value).keys()
            elif not self.source.file.is_small:
                return
        self._refuse_totals()

    def _parse(self, record: Record) -> Prompt | None:
        delimiter = self.source.delimiter
        if delimiter is None:
            return parse_record(record.value, self.field)
        row = fields_of(record.value)
        prompt = parse_record(record_of_row(row, delimiter, self.field), self.field)
        if prompt and prompt.messages:
            text = prompt.messages[-1]["content"]
            label = totals.label_of(row, LIMIT_FIELDS) or text
            amounts = (prompt.max_tokens or 0,)
            self.rows.append(totals.Row(record.line, label, amounts))
            self.text_on_line[record.line] = text
        return prompt

    def _refuse_totals(self) -> None:
        """Token limits such as 10, 20 and 30 add up by chance, so the text must be a label too."""
        found = totals.find_totals(self.rows)
        if found and _is_like_a_label(self.text_on_line[found.line]):
            advice = "remove it, or if it is a prompt, end it with a full stop"
            raise self.source.file.error(found.line, f"{found}; {advice}")


def _is_like_a_label(text: str) -> bool:
    return len(text.split()) <= LONGEST_LABEL and not text.endswith(SENTENCE_ENDS)
