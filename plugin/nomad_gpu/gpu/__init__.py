"""Records and pure rules. Nothing here does I/O or imports a sibling package."""
