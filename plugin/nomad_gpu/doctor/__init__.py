"""Follows the chain from the kernel to the scheduler. `facts` looks; the checks only judge."""
