"""The audit without a Trainer.

`observe` collects what one rank can see of a loader. `auditor` and `leakage` exchange that between the ranks, and
`checks` judges it. `results`, `report` and `plots` are what the user reads.
"""
