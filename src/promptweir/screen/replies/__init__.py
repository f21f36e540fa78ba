"""Checks on a model's reply: harmful text, URLs that a client loads by itself, and leaked secrets."""
