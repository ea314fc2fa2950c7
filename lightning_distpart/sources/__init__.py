"""Sources say what to draw. Each has a file or a folder here, and implements `core.source`."""
