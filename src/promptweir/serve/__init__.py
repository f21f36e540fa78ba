"""The HTTP service: a checking API, a proxy, and a guarded local model."""
