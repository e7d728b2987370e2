"""This package reads prompts and rollouts. A reader gives the clean result, or an error with the place and cause."""
