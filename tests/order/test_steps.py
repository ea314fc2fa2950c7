from hypothesis import assume, given
from hypothesis import strategies as st

from lightning_distpart.order.steps import Layout, evaluation_steps, training_steps
from tests.toys import flat, joined

SHAPES = st.integers(1, 300), st.integers(1, 9), st.integers(1, 9)


def batches(steps):
    result = [batch for block in steps.blocks() for batch in block.tolist()]
    assert len(result) == len(steps) and all(result)
    assert len(flat(result)) == steps.num_samples
    return result


@given(*SHAPES, st.integers(0, 300))
def test_training_steps_are_runs_of_positions(size, world_size, batch_size, start):
    assume(start <= size)
    ranks = [
        training_steps(Layout(r, world_size, batch_size), size, start=start, drop_last=True) for r in range(world_size)
    ]
    width = world_size * batch_size
    expected = [list(range(first, first + width)) for first in range(start, size - width + 1, width)]
    assert joined(map(batches, ranks)) == expected
    assert ranks[0].dropped == size - start - len(flat(expected))


@given(*SHAPES)
def test_a_short_last_step_repeats_only_for_an_idle_rank(size, world_size, batch_size):
    ranks = [training_steps(Layout(r, world_size, batch_size), size, drop_last=False) for r in range(world_size)]
    positions = flat(joined(map(batches, ranks)))
    tail = size % (world_size * batch_size)
    assert positions[:size] == list(range(size))
    assert len(positions) - size == ranks[0].repeated == (max(world_size - tail, 0) if tail else 0)
    assert max(positions) < size


@given(*SHAPES)
def test_evaluation_is_unpadded_and_in_step(size, world_size, batch_size):
    assume(size >= world_size)
    ranks = [evaluation_steps(Layout(r, world_size, batch_size), size) for r in range(world_size)]
    shards = [batches(steps) for steps in ranks]
    assert sorted(flat(flat(shards))) == list(range(size))
    assert max(map(len, flat(shards))) <= batch_size
    assert ranks[0].uneven == (batch_size == 1 and size % world_size > 0)
    if not ranks[0].uneven:
        steps = joined(shards)
        assert flat(steps) == list(range(size))
        assert len(steps) == -(-size // (world_size * batch_size))
        assert [ranks[0].position_after(count + 1) for count in range(len(steps))] == [step[-1] + 1 for step in steps]


def test_blocks_join_up():
    steps = training_steps(Layout(1, 2, 3), 600_000, drop_last=True)
    assert flat(batches(steps)) == [position for position in range(600_000) if position % 6 >= 3]
