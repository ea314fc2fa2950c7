"""From a source to one rank's batches."""
