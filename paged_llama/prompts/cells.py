"""Converting a row of a table of prompts to the record that a JSON file would have held.

Every cell of a CSV file is a string, but records.py expects numbers, booleans and lists in some
fields. prompts.py therefore passes each row through `record_of_row` first.
"""

import json
import re

from paged_llama.base.errors import BadInput, first_line
from paged_llama.prompts import records
from paged_llama.prompts.fields import Fields, trim, whole_number
from paged_llama.prompts.json_values import JSON_OPENING, check_limits

# How pandas, R, databases and spreadsheets write a missing value. "None" could also be a real
# prompt, so a cell like these is refused rather than skipped.
_MISSING_VALUES = {"nan", "null", "none", "na", "n/a", "<na>", "\\n"}
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")  # such as #REF! or #DIV/0!
_CHAT_OPENING = re.compile(r"""\[\s*\{\s*["'](role|from|content)["']""")  # such as [{"role"
_ALWAYS_JSON = ("chat_template_kwargs", "instances")  # columns that never hold plain text
_BOOLEANS = {"true": True, "false": False}


def record_of_row(row: Fields, delimiter: str, prompt_field: str | None) -> Fields:
    """Parse the row's numbers, booleans and lists. An empty cell becomes None.

    `prompt_field` is the column that the user chose with --prompt-field, if any.
    """
    cells = {key: trim(str(cell)) for key, cell in row.items()}
    record: Fields = {key: cell or None for key, cell in cells.items()}
    prompt_key = records.choose_field(record, prompt_field)
    # The columns whose text the model will see. An instruction or a question is joined with its
    # input and its context, unless the user chose a single column.
    sent_keys = [prompt_key, *records.SYSTEM_FIELDS]
    if not prompt_field and prompt_key != "prompt":
        sent_keys += records.APPENDED_FIELDS

    for key, cell in cells.items():
        if not cell:
            continue
        if key in sent_keys:
            _refuse_placeholder(key, cell)
        if key in records.LIMIT_FIELDS:
            # An invalid limit stays a string, which records.py refuses with its usual message.
            record[key] = whole_number(cell, delimiter) or cell
        elif key == "enable_thinking":
            record[key] = _BOOLEANS.get(cell.lower(), cell)
        elif key in _ALWAYS_JSON or (key == prompt_key and _holds_list(key, cell)):
            record[key] = _parse_json(key, cell)
    return record


def _refuse_placeholder(key: str, cell: str) -> None:
    if cell.lower() in _MISSING_VALUES or _SPREADSHEET_ERROR.fullmatch(cell):
        advice = "empty the cell, or use a JSON file if it is meant as text"
        raise BadInput(f"{cell!r} under {key} may stand for a missing value; {advice}")


def _holds_list(key: str, cell: str) -> bool:
    """Whether the prompt's cell is a JSON list of turns or of token ids, rather than text."""
    if key in records.LIST_FIELDS:
        return True
    if key in records.TURN_FIELDS:
        return bool(JSON_OPENING.match(cell))
    return bool(_CHAT_OPENING.match(cell))


def _parse_json(key: str, cell: str) -> object:
    check_limits(cell, key)
    try:
        return json.loads(cell)
    except ValueError as error:
        advice = "export the table as JSON, or write the cell as JSON with double quotes"
        raise BadInput(f"{key} is not valid JSON ({first_line(error)}); {advice}") from None
