"""Adapts a screen model to labeled examples and to traffic, and stores its versions."""
