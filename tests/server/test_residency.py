"""Loading and unloading, with models that are only names. No test here waits for a clock."""

import asyncio
import math
import random
import threading
from contextlib import ExitStack

import pytest
import server.harness  # noqa: F401 (it skips without the serve extra)

import visum
from visum.server.errors import Refusal
from visum.server.metrics import Metrics
from visum.server.offers import Offer
from visum.server.residency import Residency


class Machine:
    def __init__(self, budget, idle_seconds=math.inf, **sizes):
        self.sizes, self.held, self.peak, self.events = sizes, set(), 0, []
        self.gates, self.broken = {}, set()
        self.residency = Residency(budget, idle_seconds, Metrics())
        offers = [Offer(name, None, size, {}, lambda name=name: self.load(name)) for name, size in sizes.items()]
        self.residency.offer(offers, stay=False)
        self.residents = dict(zip(sizes, self.residency.residents, strict=True))

    def load(self, name):
        self.events.append(f"+{name}")
        if name in self.gates:
            assert self.gates[name].wait(120)
        if name in self.broken:
            raise visum.ModelError(f"{name}.gguf: no such file or folder.")
        self.held.add(name)
        self.peak = max(self.peak, sum(map(self.sizes.get, self.held.copy())))
        return Loaded(self, name)

    async def ask(self, name, keep=None):
        """A request, once all that it can set going has ended."""
        request = Request(self, name, keep)
        await self.settle()
        return request

    async def answer(self, *names):
        for name in names:
            await (await self.ask(name)).end()

    async def settle(self):
        gated = sum(not gate.is_set() for gate in self.gates.values())
        for _ in range(5):
            await asyncio.sleep(0)
            while len(self.residency._tasks) > gated:
                await asyncio.sleep(0.001)


class Loaded:
    def __init__(self, machine, name):
        self.machine, self.name, self.closed = machine, name, False

    def close(self):
        self.closed = True
        self.machine.events.append(f"-{self.name}")
        self.machine.held.remove(self.name)


class Request:
    def __init__(self, machine, name, keep):
        self.machine, self.ticket = machine, ExitStack()
        self.task = asyncio.create_task(machine.residency.pin(machine.residents[name], self.ticket, keep))

    @property
    def runs(self):
        return self.task.done() and not self.task.result().closed

    async def end(self):
        self.task.cancel()
        self.ticket.close()
        await self.machine.settle()


def in_a_loop(test):
    return lambda: asyncio.run(asyncio.wait_for(test(), 120))


@in_a_loop
async def test_the_least_recently_used_makes_room():
    machine = Machine(2, a=1, b=1, c=1, large=2)
    await machine.answer("a", "b", "a", "c", "a", "b")
    assert machine.events == ["+a", "+b", "-b", "+c", "-c", "+b"]
    await machine.answer("large")
    assert (machine.held, machine.peak) == ({"large"}, 2)


@in_a_loop
async def test_an_idle_model_leaves_before_an_older_one_that_is_answering():
    machine = Machine(2, a=1, b=1, c=1)
    answering = await machine.ask("a")
    await machine.answer("b", "c")
    assert answering.runs and machine.held == {"a", "c"}


@in_a_loop
async def test_first_requests_share_one_load_and_other_models_answer_meanwhile():
    machine = Machine(3, a=1, b=1, c=1)
    await machine.answer("b")
    machine.gates["a"] = threading.Event()
    waiting = [await machine.ask("a") for _ in range(3)]
    assert (await machine.ask("b")).runs and not any(request.runs for request in waiting)
    await waiting.pop(0).end()
    machine.gates["a"].set()
    await machine.settle()
    assert all(request.runs for request in waiting) and machine.events == ["+b", "+a"]


@in_a_loop
async def test_a_busy_model_ends_its_answers_and_cannot_starve_another():
    machine = Machine(2, a=1, b=1, c=1)
    first, beside = await machine.ask("a"), await machine.ask("b")
    newcomer, later, free = await machine.ask("c"), await machine.ask("a"), await machine.ask("b")
    assert [request.runs for request in (first, beside, newcomer, later, free)] == [True, True, False, False, True]
    await first.end()
    assert newcomer.runs and not later.runs
    await newcomer.end()
    assert later.runs and beside.runs and machine.events[2:] == ["-a", "+c", "-c", "+a"]


@in_a_loop
async def test_room_is_not_made_for_a_client_that_has_left():
    machine = Machine(1, a=1, b=1)
    first, newcomer, later = await machine.ask("a"), await machine.ask("b"), await machine.ask("a")
    await newcomer.end()
    assert first.runs and later.runs and machine.events == ["+a"]


@in_a_loop
async def test_a_failed_load_gives_back_its_room_and_is_tried_again():
    machine = Machine(1, a=1, b=1)
    machine.broken.add("a")
    with pytest.raises(Refusal, match=r"503.*a could not be loaded.*a\.gguf: no such file"):
        await (await machine.ask("a")).task
    assert machine.residency.taken_bytes == 0
    machine.broken.clear()
    assert (await machine.ask("a")).runs


@in_a_loop
async def test_idle_times():
    machine = Machine(3, idle_seconds=0, a=1, b=1, c=1)
    usual, kept, hour = await machine.ask("a"), await machine.ask("b", math.inf), await machine.ask("c", 3600)
    assert machine.held == {"a", "b", "c"}
    for request in (usual, kept, hour):
        await request.end()
    await machine.answer("c")  # it keeps the time that it was given
    assert machine.held == {"b", "c"}
    resident = machine.residents["c"]
    assert machine.residents["b"].expires is None and resident.expires == resident.idle_since + 3600

    answering = await machine.ask("b")
    for name in "abc":
        machine.residency.dismiss(machine.residents[name])
    await machine.settle()
    assert answering.runs and machine.held == {"b"}
    await answering.end()
    await machine.answer("c")  # and forgets it when it has been out
    assert machine.held == set()


@in_a_loop
async def test_stopping_refuses_those_that_wait():
    machine = Machine(1, a=1, b=1)
    _, waiting = await machine.ask("a"), await machine.ask("b")
    machine.residency.stop()
    with pytest.raises(Refusal, match="stopping"):
        await waiting.task


@pytest.mark.parametrize("seed", range(5))
def test_random_traffic_keeps_the_budget_and_every_request_is_served(seed):
    chance = random.Random(seed)

    async def client(machine):
        for _ in range(25):
            name, keep = chance.choice("aaabcd"), chance.choice([None, None, 0, math.inf])
            with ExitStack() as ticket:
                pinning = asyncio.create_task(machine.residency.pin(machine.residents[name], ticket, keep))
                await asyncio.sleep(0)
                if chance.random() < 0.2:
                    pinning.cancel()
                    continue
                model = await pinning
                for _ in range(chance.randrange(20)):
                    await asyncio.sleep(0)
                if chance.random() < 0.1:
                    machine.residency.dismiss(machine.residents[chance.choice("abcd")])
                assert model.name == name and not model.closed

    async def main():
        machine = Machine(5, a=1, b=2, c=3, d=5)
        await asyncio.wait_for(asyncio.gather(*(client(machine) for _ in range(6))), 120)
        await machine.settle()
        assert machine.peak == 5 and not any(resident.users for resident in machine.residents.values())
        assert machine.residency.taken_bytes == sum(map(machine.sizes.get, machine.held))

    asyncio.run(main())
