"""Errors, config files and safe writing, for every package."""
