"""Exchanges inside the calls of apps that declare their training loops."""
