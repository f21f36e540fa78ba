"""The recipe for the bundled probes."""
