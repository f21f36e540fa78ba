"""The trainable models and their vocabulary."""
