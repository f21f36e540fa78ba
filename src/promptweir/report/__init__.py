"""Self-contained HTML pages, and the charts inside them."""
