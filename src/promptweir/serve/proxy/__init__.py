"""The reverse proxy. `routes.py` parses, checks, decides and forwards each chat request."""
