"""What Kubernetes and Slurm share. Each adds its request, and how to read its queue."""
