"""The lab, in which a student writes the paged script's mechanisms and has them checked.

Writing a file: `stages` and `contracts` say what is left out, and `blank` leaves it out.
Grading it: `grader` starts `worker`, which loads the file (`student`) and runs the `checks`.
Using it: `runner` runs the model on it, and `folder` says when another command cannot.
"""
