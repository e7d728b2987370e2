"""Readers of prompt and rollout files. Each gives the clean result, or an error with the file, line and cause."""
