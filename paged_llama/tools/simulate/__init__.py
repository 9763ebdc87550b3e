"""The `simulate` command: the real scheduler on real lengths, with no model behind it.

`command.py` goes from the flags to the printout, and is the place to start reading.
"""
