"""Reading people's files of prompts and of request lengths. docs/prompts.md has the rules.

A file passes through three steps:

    files.py                  bytes to text
    formats.py                text to records, by way of json_values.py or tables.py
    prompts.py, traces.py     records to prompts (see records.py), or to lengths and times
"""

from paged_llama.prompts.chats import parse_messages
from paged_llama.prompts.prompts import read_prompts
from paged_llama.prompts.records import Prompt, parse_record

__all__ = ["Prompt", "parse_messages", "parse_record", "read_prompts"]
