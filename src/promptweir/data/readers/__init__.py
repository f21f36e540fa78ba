"""Readers that parse prompt files into rows."""
