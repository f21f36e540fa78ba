"""Classify a local model's activations during prefill, and block a harmful prompt before the first token.

Importing this package loads no inference library. A backend imports its own when a model is loaded.
"""

from promptweir.probe.chat_model import ChatModel
from promptweir.probe.generation import Reply, Stream
from promptweir.probe.guarded_model import GuardedModel
from promptweir.probe.model import Probe

__all__ = ["ChatModel", "GuardedModel", "Probe", "Reply", "Stream"]
