"""This package reads and writes Hugging Face configs and weights."""
