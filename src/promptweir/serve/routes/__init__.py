"""HTTP routes that return verdicts."""
