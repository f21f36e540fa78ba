"""Types and settings shared by all other packages."""
