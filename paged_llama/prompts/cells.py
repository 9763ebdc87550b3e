"""From a row of a table of prompts, where everything is text, to the record that it stands for."""

import json
import re

from paged_llama.base.errors import BadInput, first_line
from paged_llama.prompts import records
from paged_llama.prompts.fields import Fields, trim, whole_number
from paged_llama.prompts.json_values import JSON_OPENING, check_limits

# How pandas, R, databases and spreadsheets write a value that is missing. Each is a word too.
_MISSING_VALUES = {"nan", "null", "none", "na", "n/a", "<na>", "\\n"}
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")  # such as #REF! or #DIV/0!
_LIST_OF_TURNS = re.compile(r"""\[\s*\{\s*["'](role|from|content)["']""")
_ALWAYS_JSON = ("chat_template_kwargs", "instances")
_BOOLEANS = {"true": True, "false": False}


def record_of_row(row: Fields, delimiter: str, wanted: str | None) -> Fields:
    """The row with its numbers, switches and lists parsed, as JSON would have had them."""
    cells = {key: trim(str(cell)) for key, cell in row.items()}
    record: Fields = {key: cell or None for key, cell in cells.items()}
    prompt_key = records.choose_field(record, wanted)
    sent_keys = [prompt_key, *records.SYSTEM_FIELDS]  # the cells that the model will see
    if not wanted and prompt_key != "prompt":
        sent_keys += records.APPENDED_FIELDS

    for key, cell in cells.items():
        if not cell:
            continue
        if key in sent_keys:
            _refuse_placeholder(key, cell)
        if key in records.LIMIT_FIELDS:
            record[key] = whole_number(cell, delimiter) or cell  # left as text, it is refused
        elif key == "enable_thinking":
            record[key] = _BOOLEANS.get(cell.lower(), cell)
        elif key in _ALWAYS_JSON or (key == prompt_key and _holds_list(key, cell)):
            record[key] = _parse_json(key, cell)
    return record


def _refuse_placeholder(key: str, cell: str) -> None:
    if cell.lower() in _MISSING_VALUES or _SPREADSHEET_ERROR.fullmatch(cell):
        ways = "empty the cell, or use a JSON file if it is meant as text"
        raise BadInput(f"{cell!r} under {key} may stand for a missing value; {ways}")


def _holds_list(key: str, cell: str) -> bool:
    if key in records.LIST_FIELDS:
        return True
    if key in records.TURN_FIELDS:
        return bool(JSON_OPENING.match(cell))
    return bool(_LIST_OF_TURNS.match(cell))


def _parse_json(key: str, cell: str) -> object:
    check_limits(cell, key)
    try:
        return json.loads(cell)
    except ValueError as error:
        advice = "export the table as JSON, or write the cell as JSON with double quotes"
        raise BadInput(f"{key} is not valid JSON ({first_line(error)}); {advice}") from None
