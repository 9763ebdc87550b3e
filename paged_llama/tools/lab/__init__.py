"""The lab, in which a student writes the paged script's mechanisms and has them checked.

Start with `command.py`, which either writes the student's file or grades it.

Writing: `stages` and `contracts` list the functions to write, and `blank` removes their bodies.
Grading: `grader` starts a `worker` process, which loads the file (`student`), runs the `checks`
         and describes each failure (`report`).
Running: `runner` runs the model on the student's code. `folder` explains why another command
         cannot run in a lab folder.
"""
