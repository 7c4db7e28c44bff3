"""Creates clusters and removes them, also when their owner is gone."""
