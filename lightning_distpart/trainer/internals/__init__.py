"""Every use of a private or undocumented name of Lightning, apart from the methods that `hooks` wraps.

`names` lists them, so that a Lightning which lacks one is refused when a run starts.
"""
