"""Further lessons, one a file. They build on the two scripts, which never import them."""
