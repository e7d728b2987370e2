"""This package holds what the adapters share."""
