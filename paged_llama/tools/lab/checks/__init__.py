"""The checks of every stage. They know the contracts, and nothing of the script's own answers.

`table` lists them by stage. A check is a short function that sets up a case. A *bench* makes the
calls for it, and judges each one.
"""
