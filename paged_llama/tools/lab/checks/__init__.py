"""The checks of every stage. They test the contracts, and never compare with the script's code.

`table` lists the checks by stage. A check is a short function that describes a scenario. Most use a
test bench (`*bench.py`), which calls the student's code and verifies the result of each call.
"""
