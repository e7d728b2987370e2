"""Hugging Face configs and weights."""
