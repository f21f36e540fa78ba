"""Actions that follow a verdict: forwarding, redacting or rejecting a request, and scanning its reply.

This package imports no HTTP library, so the proxy, the LiteLLM route and the agent integrations all use it.
"""
