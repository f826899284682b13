"""The running state of a GPU node: what is known, what is stored, and who may ask."""
