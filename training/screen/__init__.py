"""The recipe for the screen model."""
