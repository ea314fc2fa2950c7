"""How the Strategy decides what each of a project's DataLoaders may safely become."""
