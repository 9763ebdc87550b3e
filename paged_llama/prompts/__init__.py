"""Reading the user's files of prompts, and traces of request lengths. See docs/prompts.md.

A *record* is one entry of a file: a JSON value, a row of a table, or a line of plain text.
A file passes through three steps:

    1. bytes to text        files.py
    2. text to records      formats.py, which calls json_values.py or tables.py
    3. records to prompts   prompts.py, which calls records.py, chats.py and cells.py
       or to a trace        traces.py, which calls times.py

fields.py and totals.py serve both prompts and traces.
"""

from paged_llama.prompts.chats import parse_messages
from paged_llama.prompts.prompts import read_prompts
from paged_llama.prompts.records import Prompt, parse_record

__all__ = ["Prompt", "parse_messages", "parse_record", "read_prompts"]
