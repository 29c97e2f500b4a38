"""SequenceState against a plain list of tokens, on pages that hold the tokens themselves."""

import itertools
import random
import weakref

import pytest

from visum.ops.program import KvSlot, RecurrentSlot
from visum.ops.state import MOST_SNAPSHOTS, SequenceState, StateLayout

PAGE = 4


class Memory:
    nbytes = 1

    def __init__(self, address, tokens):
        self.address, self.tokens = address, tokens


class Allocator:
    page_size = PAGE

    def __init__(self, windows, recurrent=False):
        groups = tuple((KvSlot(1, 1, 1, window),) for window in windows)
        self.layout = StateLayout(groups, (RecurrentSlot((1,)),) * recurrent)
        self.made, self.alive = 0, weakref.WeakValueDictionary()

    def new_pages(self, group, count):
        return [self._page([None] * PAGE) for _ in range(count)]

    def copy_page(self, group, page):
        return self._page(list(page.tokens))

    def blank_recurrent(self):
        return Memory(None, [])

    def _page(self, tokens):
        self.made += 1
        page = self.alive[self.made] = Memory(self.made, tokens)
        return page

    def step(self, state, tokens, dropped=0):
        """As a back end and its caller do. The last `dropped` tokens are written, and not kept."""
        state.reserve(len(tokens))
        for table in state.page_tables:
            for position, token in enumerate(tokens, state.length):
                self.alive[table[position // PAGE]].tokens[position % PAGE] = token
        kept = tokens[: len(tokens) - dropped]
        if state.recurrent:
            state.recurrent = Memory(None, state.recurrent.tokens + kept)
        state.length += len(kept)
        state.trim()

    def check(self, state, tokens):
        """The next row finds all that it may see."""
        assert state.length == len(tokens)
        for window, table in zip(self.layout.windows, state.page_tables, strict=True):
            seen = range(max(len(tokens) + 1 - window, 0) if window else 0, len(tokens))
            assert [self.alive[table[at // PAGE]].tokens[at % PAGE] for at in seen] == tokens[seen.start :]
        assert not state.recurrent or state.recurrent.tokens == tokens


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("windows", [(None,), (6,), (1, None, 9), ()], ids=str)
def test_any_history_reads_as_a_list(windows, recurrent):
    for seed in range(25):
        rng, fresh, allocator = random.Random(seed), itertools.count(), Allocator(windows, recurrent)
        sequences = [(SequenceState(allocator), [])]
        for _ in range(80):
            state, tokens = rng.choice(sequences)
            wanted = rng.choice([rng.randint(0, len(tokens)), max(len(tokens) - rng.randint(0, 5), 0)])
            length = state.reachable(wanted)
            assert length <= wanted if allocator.layout.forgets else length == wanted
            match rng.choice(["step"] * 4 + ["snapshot", "fork", "fork", "rewind"]):
                case "step":
                    new = list(itertools.islice(fresh, rng.choice([1, 1, 2, 5, 13])))
                    dropped = rng.choice([0, 0, rng.randint(0, len(new))])
                    allocator.step(state, new, dropped)
                    tokens += new[: len(new) - dropped]
                case "snapshot":
                    state.snapshot(lasting=rng.random() < 0.5)
                case "fork":
                    sequences.append((state.fork(length), tokens[:length]))
                    if len(sequences) > 4:
                        del sequences[rng.randrange(5)]
                case "rewind":
                    state.rewind(length)
                    del tokens[length:]
            for pair in sequences:
                allocator.check(*pair)


def filled(allocator, length):
    state = SequenceState(allocator)
    allocator.step(state, list(range(length)))
    return state


def test_a_fork_allocates_nothing_and_then_copies_at_most_one_page():
    allocator = Allocator([None])
    source = filled(allocator, 10 * PAGE)
    inside, between = source.fork(5 * PAGE + 1), source.fork(5 * PAGE)
    assert allocator.made == 10
    assert len(source.memory() | inside.memory() | between.memory()) == 10
    for made, state in enumerate((inside, between, source), 11):
        allocator.step(state, [-1])
        assert allocator.made == made


def test_pages_go_with_the_last_state_that_holds_them():
    allocator = Allocator([None])
    source = filled(allocator, 10 * PAGE)
    fork = source.fork(3 * PAGE)
    del source
    assert len(allocator.alive) == fork.nbytes == 3
    del fork
    assert not allocator.alive


@pytest.mark.parametrize("snapshots", [0, MOST_SNAPSHOTS])
def test_a_sliding_slots_memory_is_bounded(snapshots):
    allocator = Allocator([3 * PAGE])
    state = SequenceState(allocator)
    for token in range(400):
        allocator.step(state, [token])
        if snapshots and token % 30 == 0:
            state.snapshot()
        assert len(allocator.alive) == state.nbytes <= 5 * (1 + snapshots) + 4 * bool(snapshots)


def test_snapshots_are_bounded_and_counted_and_lasting_ones_go_last():
    allocator = Allocator([], recurrent=True)
    state = SequenceState(allocator)
    for token in range(50):
        allocator.step(state, [token])
        state.snapshot(lasting=state.length == 7)
    kept = {state.reachable(length) for length in range(51)}
    assert kept == {0, 7, *range(52 - MOST_SNAPSHOTS, 51)}
    assert state.nbytes == len(kept)


@pytest.mark.parametrize(("windows", "recurrent"), [([6], False), ([None], True)])
def test_only_a_snapshot_reaches_what_was_forgotten(windows, recurrent):
    allocator = Allocator(windows, recurrent)
    state = filled(allocator, 17)
    state.snapshot()
    allocator.step(state, list(range(17, 60)))
    assert state.reachable(30) == 17
    for go_back in (state.rewind, state.fork):
        with pytest.raises(ValueError, match="no snapshot at 30"):
            go_back(30)
    allocator.check(state.fork(17), list(range(17)))
    allocator.check(state, list(range(60)))
