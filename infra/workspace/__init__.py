"""Creates a Databricks workspace with a volume for gpuflow. It belongs to no run."""
