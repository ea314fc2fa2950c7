"""What is said when a stream's ``__len__`` proves wrong."""


def longer_than_stated(dataset: object) -> str:
    return (
        f"{type(dataset).__name__} gives more samples than its __len__ says. As in Lightning, an epoch ends at that "
        "length, and the rest is left out. To use all of it, correct __len__ or remove it."
    )


def shorter_than_stated(dataset: object) -> str:
    return (
        f"{type(dataset).__name__} has ended before the length that its __len__ gives. So schedules count on too many "
        "steps, and Lightning skips the validation at the epoch's end. Correct __len__, or remove it."
    )
