"""The `simulate` command: the paged script's scheduler on real request lengths, with no model.

Start with `command.py`, which goes from the flags to the printout.

Input:      `flags` and `settings` (the command line), `setup` (the model, pool and GPUs, looked up
            in `shapes`, `cards` and `presets`) and `workload` (the requests).
Simulation: `experiment` and `scripts` run the policies in `contiguous` and `paging`. Each run
            reports to a `meter`, and `roofline` estimates the time of each step.
Sizing:     `capacity` calculates how many chats fit, without simulating.
Output:     `tables`, `arithmetic` and `plot`.
"""
