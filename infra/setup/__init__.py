"""Makes nodes ready to train: drivers, recipes, Python, and the checks."""
