"""An OpenAI-compatible HTTP server for the engine in api/engine.py.

A request passes through these files in order:

    middleware.py   refuses requests from web pages that are not allowed
    routes.py       checks the API key and reads the body
    parsing.py      parses the body into the fields of protocol.py, and tokenizes the prompts
    worker.py       passes the prompts to the engine's thread, and the new tokens back
    replies.py      formats the tokens as OpenAI's JSON

command.py starts the server. Read worker.py first.
"""
