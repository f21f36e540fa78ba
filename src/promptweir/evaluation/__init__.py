"""Metrics, intervals and thresholds for every detector."""
