"""What a task is given so that it can use its GPUs."""
