"""Per-layer analysis of a language model, and its report."""
