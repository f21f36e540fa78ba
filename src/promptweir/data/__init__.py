"""Files of prompts: reading them, and checking them in bulk."""
