"""Sources whose place is more than one number. A feed asks readers, which live in the workers, for steps."""
