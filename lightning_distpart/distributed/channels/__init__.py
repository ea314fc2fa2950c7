"""The ways in which ranks reach each other: gloo, the process group's store, or a strategy's own collectives."""
