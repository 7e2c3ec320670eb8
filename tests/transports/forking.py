"""Stories of a node that forks. Each runs as a program, since how a child exits is the point."""

import ctypes
import gc
import mmap
import multiprocessing
import os
import select
import socket
import sys
import tempfile
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from tests.support.waiting import wait_until
from tests.transports.nixl.nodes import BLOCK_LEN, Node, NodeProcess
from tiering import Layout, Reason, Tier
from transports import Loss, Outcome, Received, Write, forks
from transports.descriptors import EPOLL, is_channel, open_descriptors, watched_by
from transports.zmq import ZmqLink


def fork(story):
    """The child leaves by `sys.exit`, through atexit handlers, finalizers and destructors."""
    pid = os.fork()
    if not pid:
        multiprocessing.process._children.clear()  # Or its exit would end the parent's peer.
        story()
        sys.exit(0)
    return pid


def succeeds(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0


def hear(link):
    return wait_until(link.receive)[0]


def channels():
    return {name for name in open_descriptors().values() if is_channel(name)}


def epoll_sets():
    return {fd: watched_by(fd) for fd, name in open_descriptors().items() if name == EPOLL}


def exchange(node, peer, value):
    """Each writes to the other."""
    node.fill(value)
    assert node.write(peer.endpoint, [0]) is Outcome.DONE
    assert (peer.read([0]) == value).all()
    peer.fill(value + 1)
    assert peer.write(node.endpoint, [1]) is Outcome.DONE
    assert (node.read([1]) == value + 1).all()


def a_child_lets_go_and_exits(cma):
    peer, users = NodeProcess(allow_cma=cma), socket.socketpair()
    users_epoll = select.epoll()
    users_epoll.register(users[0])
    before = channels()
    made = {"node": Node(allow_cma=cma), "a": ZmqLink("127.0.0.1:0"), "b": ZmqLink("127.0.0.1:0")}
    made["node"].fence_window()
    exchange(made["node"], peer, 1)
    made["a"].send(made["b"].address, b"before")
    hear(made["b"])
    parents = channels() - before

    def meddle():
        transport, link = made["node"].transport, made["a"]
        assert before <= channels() and parents and parents.isdisjoint(channels())
        assert list(epoll_sets().values()).count(watched_by(users_epoll.fileno())) == 1
        users[1].send(b"still the user's")
        assert users_epoll.poll(30)
        for use in [
            lambda: transport.submit(Write(0, peer.endpoint, [0], [0])),
            lambda: transport.detach(peer.endpoint),
            lambda: transport.fence_writes([0]),
            lambda: link.send(made["b"].address, b"from the child"),
            lambda: link.hang_up(made["b"].address),
            lambda: link.wait(None),
            transport.fence_window,
            transport.poll,
            link.receive,
        ]:
            with pytest.raises(RuntimeError, match="forked child"):
                use()
        endpoint = made["node"].endpoint
        window = (ctypes.c_uint8 * BLOCK_LEN).from_address(endpoint.base_addr)
        np.asarray(window)[:] = 99
        link.wake()
        link.close()
        transport.close()

    def drop():
        made.clear()
        gc.collect()

    for story in (meddle, drop, lambda: None):
        assert succeeds(fork(story))
    worker = multiprocessing.get_context("fork").Process(target=meddle)
    worker.start()
    worker.join()
    assert worker.exitcode == 0

    assert (made["node"].read([0]) == 1).all()
    exchange(made["node"], peer, 3)
    made["node"].fence_window()
    exchange(made["node"], peer, 5)
    made["a"].send(made["b"].address, b"after")
    assert hear(made["b"]) == Received(made["a"].address, b"after")
    peer.kill()


def a_lingering_child_keeps_nothing_alive(cma):
    """The parent dies without closing anything, so only the kernel tells its peers."""
    ours, theirs = multiprocessing.Pipe()

    def parent():
        ours.close()
        node, link = Node(allow_cma=cma), ZmqLink("127.0.0.1:0")
        theirs.send((node.endpoint, link.address))
        hear(link)
        fork(lambda: (theirs.send("lingering"), theirs.poll(None)))
        os._exit(0)

    pid = fork(parent)
    endpoint, address = ours.recv()
    writer, dialler = Node(allow_cma=cma), ZmqLink("127.0.0.1:0", peer_timeout_s=3600)
    assert writer.write(endpoint) is Outcome.DONE
    dialler.send(address, b"hello")
    assert ours.recv() == "lingering" and succeeds(pid)

    assert hear(dialler).loss is Loss.DROPPED
    assert writer.write(endpoint) is not Outcome.DONE
    ZmqLink(address).close()


def new_tiers_work_in_children_and_grandchildren(cma):
    def tier(name):
        made = Tier(Layout(4096), "1MiB", allow_cma=cma)
        made.put([name], [name.ljust(4096)])
        return made

    def takes(client, address, name):
        with client.load([name], address) as load:
            assert load.result().reason is Reason.COMPLETE, load.result()
        return client.match([name]) == 1

    def generation(name, elder, elder_name, then):
        ours, theirs = multiprocessing.Pipe()
        address = elder.address

        def child():
            own = tier(name)
            assert takes(own, address, elder_name)
            theirs.send(own.address)
            theirs.recv()
            then(own)
            own.close()
            os._exit(0)

        pid = fork(child)
        theirs.close()
        assert takes(elder, ours.recv(), name)
        ours.send("done")
        assert succeeds(pid)

    def grandchild(own):
        generation(b"grandchild", own, b"child", lambda _: None)

    with tier(b"parent") as parent:
        generation(b"child", parent, b"parent", grandchild)


def a_child_forked_after_the_close_starts_afresh(cma):
    peer, node = NodeProcess(allow_cma=cma), Node(allow_cma=cma)
    exchange(node, peer, 1)
    node.transport.close()

    assert succeeds(fork(lambda: exchange(Node(allow_cma=cma), peer, 3)))
    peer.kill()


def a_childs_agents_stay_out_of_the_parents_epoll_sets(cma):
    peer, node = NodeProcess(allow_cma=cma), Node(allow_cma=cma)
    exchange(node, peer, 1)
    ours, theirs = multiprocessing.Pipe()

    def child():
        own = Node(allow_cma=cma)
        for value in (3, 5):
            own.fence_window()
            exchange(own, peer, value)
        theirs.send(channels())
        theirs.recv()

    before, pid = channels(), fork(child)
    theirs.close()
    inodes = {f"ino:{int(name.split('[')[1][:-1]):x} " for name in ours.recv() - before}
    for epoll in epoll_sets():
        with open(f"/proc/self/fdinfo/{epoll}") as file:  # noqa: PTH123
            members = file.read()
        assert inodes and not any(inode in members for inode in inodes)
    ours.send("done")
    assert succeeds(pid)
    exchange(node, peer, 7)
    peer.kill()


def forks_amid_fences_and_writes(cma):
    peer, node = NodeProcess(allow_cma=cma), Node(allow_cma=cma)

    def child():
        own = Node(allow_cma=False, num_threads=1)
        assert own.write(own.endpoint, [0], [1]) is Outcome.DONE

    with repeating(node.fence_window), repeating(lambda: node.write(peer.endpoint)):
        assert all(succeeds(fork_and_leave(child)) for _ in range(5))
    exchange(node, peer, 1)
    peer.kill()


def fork_and_leave(story):
    """Without unwinding the parent's `with`, whose threads the child lacks."""
    return fork(lambda: (story(), os._exit(0)))


@contextmanager
def repeating(action):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def a_pool_is_private_in_a_child(cma):
    with tempfile.TemporaryFile() as file:
        file.truncate(10_000)
        pools = [mmap.mmap(-1, 10_000), mmap.mmap(file.fileno(), 0)]
    closed = mmap.mmap(-1, 10_000)
    for pool in [*pools, closed]:
        forks.make_private_in_children(pool)
    closed.close()
    shared = mmap.mmap(-1, 10_000)  # Most likely where the closed one was.
    views = [np.frombuffer(pool, np.uint8) for pool in [*pools, shared]]
    for view in views:
        view[:] = 1

    def scribble():
        assert [view.max() for view in views] == [0, 0, 1]
        for view in views:
            view[:] = 2

    assert succeeds(fork(scribble))
    assert [view.max() for view in views] == [1, 1, 2]


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2] == "cma")
