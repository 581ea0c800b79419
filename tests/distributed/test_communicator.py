"""The exchanges among a group's tasks, with threads for workers."""

import asyncio
import random
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from maxmargin.optim.control import Control

pytest.importorskip("distributed")
from maxmargin.distributed.smo.communicator import Communicator, Mailbox


class Peer:
    """Stands for the actor of a mailbox, and counts its messages."""

    def __init__(self, name):
        self.mailbox, self.messages = Mailbox(name), []

    def deliver(self, message):
        time.sleep(random.Random(repr(message)).random() / 500)
        self.messages.append(message)
        asyncio.run(self.mailbox.deliver(message))
        return Future()


def together(size, work, late=()):
    peers = [Peer(f"task {rank}") for rank in range(size)]

    def run(rank):
        control = Control(0.0, deadline=0.0) if rank in late else Control(0.0)
        return work(Communicator(f"task {rank}", rank, peers, [1] * size, control))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size))), peers


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 7, 8, 11])
def test_values_arrive_by_rank(size):
    def work(own):
        return [
            (own.gather((turn, own.rank)), own.exchange([(own.rank, to) for to in range(size)]))
            for turn in range(3)
        ]

    results, peers = together(size, work)
    for rank, turns in enumerate(results):
        for turn, (gathered, received) in enumerate(turns):
            assert gathered == [(turn, sender) for sender in range(size)]
            assert received == [(sender, rank) for sender in range(size)]
    assert not any(peer.mailbox.inboxes for peer in peers)


@pytest.mark.parametrize(("size", "messages"), [(1, 0), (2, 1), (5, 3), (16, 4)])
def test_a_gather_takes_logarithmically_many_messages(size, messages):
    _, peers = together(size, lambda own: own.gather(own.rank))
    assert [len(peer.messages) for peer in peers] == [messages] * size


@pytest.mark.parametrize("late", [(), (0,), (3,)])
def test_all_agree_that_one_is_late(late):
    results, _ = together(6, lambda own: own.gather(None) and own.is_late, late)
    assert results == [bool(late)] * 6
