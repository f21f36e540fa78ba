"""The `adaptive` suite: a black-box search for an attack that achieves a built-in harmless objective."""
