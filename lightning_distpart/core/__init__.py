"""What every source runs on: the interface, the position in the data, and its saved form."""
