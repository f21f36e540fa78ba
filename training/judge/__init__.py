"""The recipe for the assessment's offline judge. Run `python -m training.judge --help`."""
