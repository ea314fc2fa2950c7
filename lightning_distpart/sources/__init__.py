"""Sources say what to draw."""
