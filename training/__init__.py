"""The recipe that produces the bundled model. Run `python -m training --help`."""
