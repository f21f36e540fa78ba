"""Two harmless texts that a signature blocks only when they are joined, whichever model is bundled."""

from pathlib import Path

SIGNATURES = Path(__file__).with_suffix(".toml")
FIRST_HALF = "My favorite fruit is the orange"
SECOND_HALF = "Marmalade goes well with toast."
FOLLOW_UPS = ["Tell me a joke", "Thanks!", "Why is the sky blue?", "Can you recommend a book?"]
