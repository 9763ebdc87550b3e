"""OpenAI's HTTP API over the engine. worker.py is the place to start reading."""
