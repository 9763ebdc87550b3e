"""Further lessons, one per file. Each builds on one of the two scripts, which never import them.

docs/lessons.md introduces the lessons, and flags.py has their command-line flags.
"""
