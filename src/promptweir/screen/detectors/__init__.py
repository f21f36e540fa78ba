"""The detectors that score one text."""
