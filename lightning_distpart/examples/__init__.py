"""Programs to run and to copy from. Their names are not part of the API."""
