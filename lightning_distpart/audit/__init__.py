"""The audit without a Trainer: observing loaders, checks as pure functions of what was observed, and the report."""
