"""These are the parts of tools/run_recipes.py."""
