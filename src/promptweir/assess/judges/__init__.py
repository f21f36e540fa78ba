"""Judges that assign a trial's outcome: marker checks, the offline classifier and an LLM rubric."""
