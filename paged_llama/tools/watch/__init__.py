"""`watch`: the pool, live in the terminal."""
