"""The parts of tools/run_recipes.py."""
