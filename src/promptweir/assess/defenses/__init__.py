"""Each defense wraps a target to make another target."""
