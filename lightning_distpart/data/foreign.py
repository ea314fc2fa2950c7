"""Recognising other libraries' objects without importing those libraries."""


def is_from(value: object, library: str, *names: str) -> bool:
    """Whether the value's class, or a base of it, is the library's and, if names are given, has one of them."""
    return any(
        str(kind.__module__).partition(".")[0] == library and (not names or kind.__name__ in names)
        for kind in type(value).__mro__
    )
