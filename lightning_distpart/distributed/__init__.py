"""How ranks reach each other, agree, and find out which of them is stuck.

`agreement.Team` has the collectives, and runs them over one of the `channels`. Each of its waits goes through
`watching`, which also decides when the `watchdog` thread runs. The ranks' threads talk through the `store`, and
`diagnosis` puts their answers into words, from what `activity` has noted.
"""
