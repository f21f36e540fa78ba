"""Activation extraction and probe fitting."""
