"""`replay`: a run as a web page to step through."""
