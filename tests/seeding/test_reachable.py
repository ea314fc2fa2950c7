import random

from lightning_distpart.seeding.reachable import reachable

GENERATOR = random.Random(0)


def test_a_global_that_only_a_comprehension_names_is_found():
    def transform(rows):
        return [row + GENERATOR.random() for row in rows]

    assert any(part is GENERATOR for part in reachable({"transform": transform}))
