"""An MCP proxy that checks the text that a server sends to its client."""
