"""The checks. Each is a pure function from what all ranks have observed to a `Verdict`, so all ranks get the same."""
