"""Code that the recipes for the screen, the probes and the judge share."""
