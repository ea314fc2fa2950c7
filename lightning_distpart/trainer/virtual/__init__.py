"""Training as a fixed number of virtual devices would, on fewer real ones."""
