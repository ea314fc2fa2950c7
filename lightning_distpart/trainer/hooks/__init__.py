"""The only code that wraps Lightning.

Each run of a Trainer has one `Run`. It wraps each method in `table.METHODS` once, and passes Lightning's public hooks
on. A `Feature` joins the run, and is called for the methods and hooks that it defines, in its `Order`.
"""
