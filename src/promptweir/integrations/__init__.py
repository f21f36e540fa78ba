"""In-process adapters for agent frameworks. Each module imports its framework, which is installed separately."""
