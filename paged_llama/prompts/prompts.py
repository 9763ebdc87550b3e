"""Reading a file of prompts, for --prompts. run.py calls `read_prompts`.

formats.py splits the file into records, and records.py turns each record into a `Prompt`. This
file is the loop between the two. It also tells the user what was skipped or ignored.
"""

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

# Fields of a saved API request that are ignored, because the command line sets how to sample.
UNUSED_SETTINGS = {"temperature", "top_p", "top_k", "n", "stop", "tools", "choices", "options"}
MAX_LABEL_WORDS = 3  # in the label of a row of totals, such as "Total of all"
SENTENCE_ENDS = (".", "?", "!", "。", "？", "！")


def read_prompts(
    path: str, count: int, field: str | None = None, quiet: bool = False
) -> list[Prompt]:
    """The first `count` prompts of a file. Unless `quiet`, a note says if the file has more.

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
    """Makes one pass over a file, collecting its prompts and the counts for the notes."""

    def __init__(self, source: Source, field: str | None) -> None:
        self.source = source
        self.field = field
        self.prompts: list[Prompt] = []
        self.found = 0  # all prompts seen, including those beyond the number asked for
        self.skipped = 0  # records that hold no prompt
        self.unused_settings: set[str] = set()
        # Only for a table: what `_refuse_totals` needs to know of each row.
        self.rows: list[totals.Row] = []
        self.prompt_on_line: dict[int, str] = {}

    def read(self, count: int) -> None:
        """Keep the first `count` prompts. The rest of a small file is still checked for errors."""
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
            self.prompt_on_line[record.line] = text
        return prompt

    def _refuse_totals(self) -> None:
        """Refuse a spreadsheet's row of totals, which would send "Total" as a prompt.

        Token limits such as 10, 20 and 30 can add up by chance. So the row is refused only if its
        prompt also looks like a label.
        """
        found = totals.find_totals(self.rows)
        if found and _is_like_a_label(self.prompt_on_line[found.line]):
            advice = "remove it, or if it is a prompt, end it with a full stop"
            raise self.source.file.error(found.line, f"{found}; {advice}")


def _is_like_a_label(text: str) -> bool:
    return len(text.split()) <= MAX_LABEL_WORDS and not text.endswith(SENTENCE_ENDS)
