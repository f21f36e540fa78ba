"""Renders an assessment's `report.html`."""
