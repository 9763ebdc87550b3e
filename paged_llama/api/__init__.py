"""The Python API. Start with `LLM` in llm.py, which drives the `Engine` in engine.py."""
