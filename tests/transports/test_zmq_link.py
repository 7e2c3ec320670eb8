import gc
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import zmq

from tests.support.waiting import wait_until
from transports import Loss, Lost, Received
from transports.admission import Admission
from transports.control import MAX_FRAME_BYTES
from transports.zmq import ZmqLink, frames, local_address_towards


@pytest.fixture
def link():
    links = []

    def make(listen="127.0.0.1:0", allow=(), secret=None, **options):
        admission = Admission(allow, [secret] if secret else [])
        links.append(ZmqLink(listen, admission=admission, **options))
        return links[-1]

    yield make
    for made in links:
        made.close()


@pytest.fixture
def dealer():
    context = zmq.Context()
    sockets = []

    def make(identity, target):
        sockets.append(context.socket(zmq.DEALER))
        if identity:
            sockets[-1].identity = identity
        sockets[-1].connect(f"tcp://{target}")
        return sockets[-1]

    yield make
    context.destroy(linger=0)


@pytest.fixture
def deaf_port():
    """Bound, so that nobody else takes it, but not listening."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def take(link, count=1):
    """A lost wake-up would sleep through the whole allowance, and fail."""
    news, give_up_at = [], time.monotonic() + 30
    while len(news) < count:
        link.wait(30)
        assert time.monotonic() < give_up_at, f"only got {news[-3:]}"
        news += link.receive()
    return news


def loss(link):
    (lost,) = take(link)
    return lost


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def test_frames_arrive_in_order_under_the_advertised_name(link):
    a, b = link("localhost:0"), link()
    assert a.address.startswith("localhost:")
    sent = [b"", b"\0" * (1 << 20), *(b"%d" % n for n in range(3000))]
    for frame in sent:
        a.send(b.address, frame)
    assert take(b, len(sent)) == [Received(a.address, frame) for frame in sent]
    b.send(a.address, b"back")
    # `b` dials during a later call, once it has the name's IP.
    assert wait_until(lambda: b.receive() or a.receive()) == [Received(b.address, b"back")]


def test_advertise_takes_the_bound_port_unless_it_has_one(link):
    a = link(advertise="127.0.0.1")
    a.send(a.address, b"me")
    assert take(a) == [Received(a.address, b"me")]
    assert not link(advertise="name:0").address.endswith(":0")
    assert link(advertise="name:7").address == "name:7"


@pytest.mark.parametrize(
    ("listen", "options", "cause"),
    [
        ("0.0.0.0:0", {}, "advertise"),
        ("[::]:0", {}, "advertise"),
        ("127.0.0.1:0", {"advertise": "0.0.0.0"}, "advertise"),
        ("127.0.0.1:0", {"admission": Admission(secrets=[b""])}, "secret is empty"),
        ("127.0.0.1:0", {"peer_timeout_s": 0}, "peer_timeout_s"),
    ],
)
def test_bad_settings_are_named(listen, options, cause):
    with pytest.raises(ValueError, match=cause):
        ZmqLink(listen, **options)


def test_a_port_in_use_is_named(link):
    address = link().address
    with pytest.raises(OSError, match=f"{address}: Address already in use"):
        ZmqLink(address)


def test_refused_dials_free_their_sockets(link, deaf_port):
    a = link()
    before = descriptors()
    for _ in range(100):
        a.send(deaf_port, b"one")
        a.send(deaf_port, b"two")
        lost = loss(a)
        assert (lost.peer, lost.loss) == (deaf_port, Loss.REFUSED)
    wait_until(lambda: not a.receive() and descriptors() <= before)


@pytest.mark.parametrize("peer", ["no-port", "127.0.0.1:0", "nowhere.invalid:1"])
def test_an_undiallable_name_is_a_loss(link, peer):
    def resolve(host):
        raise socket.gaierror("no such name")

    a = link(resolve=resolve)
    a.send(peer, b"hello")
    assert loss(a).loss is Loss.REFUSED


def test_a_slow_name_delays_nobody_and_times_out(link):
    release = threading.Event()

    def resolve(host):
        if host == "slow.invalid":
            release.wait()
        return ["127.0.0.1"]

    a, impatient = link(resolve=resolve), link(resolve=resolve, peer_timeout_s=0.05)
    port = a.address.split(":")[1]
    a.send(f"slow.invalid:{port}", b"slow")
    a.send(f"quick.invalid:{port}", b"quick")
    assert take(a) == [Received(a.address, b"quick")]
    impatient.send(f"slow.invalid:{port}", b"never")
    assert "did not resolve" in loss(impatient).detail
    release.set()
    assert take(a) == [Received(a.address, b"slow")]


@pytest.mark.parametrize("host", ["127.0.0.1", "[::ffff:127.0.0.1]", "name.invalid"])
def test_a_forbidden_address_is_never_dialled(link, host):
    a = link(allow=["127.0.0.2"], resolve=lambda name: ["127.0.0.1"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        a.send(f"{host}:{server.getsockname()[1]}", b"hello")
        lost = loss(a)
        assert (lost.loss, lost.detail) == (Loss.DENIED, "127.0.0.1 is not on the allow-list")
        a.close()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_allowed_ip_of_a_name_is_the_one_dialled(link):
    a = link(allow=["127.0.0.1"], resolve=lambda name: ["127.0.0.2", "127.0.0.1"])
    a.send("name.invalid:" + a.address.split(":")[1], b"hello")
    assert take(a) == [Received(a.address, b"hello")]


def test_last_words_come_before_the_loss_and_a_restart_is_dialled_afresh(link):
    a, b = link(), link()
    a.send(b.address, b"hello")
    take(b)
    for n in range(600):
        b.send(a.address, b"%d" % n)
    b.hang_up(a.address)
    a.wait(30)
    b.close()
    *words, lost = take(a, 601)
    assert [word.frame for word in words] == [b"%d" % n for n in range(600)]
    assert (lost.peer, lost.loss) == (b.address, Loss.DROPPED)
    reborn = link(b.address)
    a.send(b.address, b"again")
    assert take(reborn) == [Received(a.address, b"again")]


def test_hanging_up_and_dialling_again_loses_nothing_and_frees_the_socket(link):
    a, b = link(), link()
    before = descriptors()
    for n in range(50):
        a.send(b.address, b"%d" % n)
        a.hang_up(b.address)
    assert [news.frame for news in take(b, 50)] == [b"%d" % n for n in range(50)]
    wait_until(lambda: not a.receive() and not b.receive() and descriptors() <= before)


def test_hanging_up_withdraws_a_loss(link, deaf_port):
    a = link()
    a.send(deaf_port, b"hello")
    a.wait(30)
    a.hang_up(deaf_port)
    assert a.receive() == []


def test_a_frozen_peer_is_dropped(link):
    a = link(peer_timeout_s=0.5)
    script = (
        "import sys; from transports.zmq import ZmqLink; link = ZmqLink('127.0.0.1:0');"
        "print(link.address, flush=True); link.wait(60); print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        try:
            a.send(child.stdout.readline().strip(), b"hello")
            child.stdout.readline()
            os.kill(child.pid, signal.SIGSTOP)
            assert loss(a).loss is Loss.DROPPED
        finally:
            child.kill()


def test_a_silent_listener_times_out_or_fills_the_queue(link):
    with socket.create_server(("127.0.0.1", 0)) as server:
        peer = f"127.0.0.1:{server.getsockname()[1]}"
        impatient, patient = link(peer_timeout_s=0.05), link(peer_timeout_s=600)
        impatient.send(peer, b"hello")
        assert loss(impatient) == Lost(peer, Loss.REFUSED, "it did not answer within 0.05 s")
        for _ in range(20_000):
            patient.send(peer, b"hello")
        assert "queue is full" in loss(patient).detail


def test_an_oversized_frame_is_a_loss(link):
    a, b = link(), link()
    a.send(b.address, bytes(MAX_FRAME_BYTES + 1))
    assert "over the limit" in loss(a).detail


def test_frames_of_the_wrong_shape_or_from_a_bad_identity_are_dropped(link, dealer):
    a = link()
    for identity in [None, b"no-port", b"host:0", b"\xff:1"]:
        stranger = dealer(identity, a.address)
        stranger.send(b"bad name")
        wait_until(lambda: a._gate.advance() or frames.has_message(a._inbox.socket))
        assert a.receive() == []
    stock = dealer(b"stock:1", a.address)
    stock.send_multipart([b"two", b"parts"])
    stock.send(b"good")
    assert take(a) == [Received("stock:1", b"good")]


def test_a_new_connection_is_heard_beside_an_old_one_with_its_identity(link):
    a, old, new = link(), link(advertise="same:1"), link(advertise="same:1")
    for sender in (old, new):
        sender.send(a.address, b"hello")
        assert take(a) == [Received("same:1", b"hello")]


def test_any_names_and_ips_of_one_listener_are_all_heard(link):
    a, b = (
        link(resolve=lambda _: ["127.0.0.1"]),
        link("0.0.0.0:0", ["127.0.0.0/8"], advertise="127.0.0.1"),
    )
    port = b.address.split(":")[1]
    names = [f"{host}:{port}" for host in ["127.0.0.1", "127.0.0.2", "localhost", "127.0.0.3"]]
    for name in names * 2:
        a.send(name, name.encode())
        assert wait_until(lambda: a.receive() or b.receive()) == [
            Received(a.address, name.encode())
        ]


def test_names_of_one_ip_share_a_connection_so_a_router_hears_them_all(link):
    a = link(resolve=lambda _: ["127.0.0.1"])
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.router_handover = 1
        port = router.bind_to_random_port("tcp://127.0.0.1")
        first, second, third = (f"{host}:{port}" for host in ["127.0.0.1", "one", "two"])

        def is_heard(name):
            a.send(name, name.encode())
            wait_until(lambda: not a.receive() and router.poll(0))
            return router.recv_multipart() == [a.address.encode(), name.encode()]

        assert all(map(is_heard, [first, second, third, first, second]))
        a.hang_up(first)
        wait_until(lambda: not a.receive() and first not in a._outbox._ways)
        assert is_heard(second)

    assert {(lost.peer, lost.loss) for lost in take(a, 2)} == {
        (second, Loss.DROPPED),
        (third, Loss.DROPPED),
    }


def test_a_shared_secret_connects(link):
    a, b = link(secret=b"sesame"), link(secret=b"sesame")
    a.send(b.address, b"hello")
    assert take(b) == [Received(a.address, b"hello")]


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [(None, b"sesame", "has none"), (b"sesame", None, "has none"), (b"sesame", b"x", "differs")],
)
def test_unequal_secrets_are_denied(link, ours, theirs, cause):
    a, b = link(secret=ours), link(secret=theirs)
    for _ in range(30):
        a.send(b.address, b"hello")
        lost = loss(a)
        assert lost.loss is Loss.DENIED
        assert cause in lost.detail and "sesame" not in lost.detail
    assert b.receive() == []


def test_wake_ends_one_wait_and_is_harmless_after_close():
    gc.collect()
    before = descriptors()
    a = ZmqLink("127.0.0.1:0")
    for _ in range(3):
        a.wake()
        a.wait(None)
    started_at = time.monotonic()
    a.wait(0.02)
    assert time.monotonic() - started_at >= 0.02
    a.close()
    a.wake()
    a.close()
    assert descriptors() <= before


def test_a_link_that_is_never_closed_frees_its_sockets(link):
    b = link()
    before = descriptors()
    a = ZmqLink("127.0.0.1:0")
    a.send(b.address, b"hello")
    take(b)
    del a
    wait_until(lambda: not b.receive() and descriptors() <= before)


def test_sending_and_receiving_keep_the_gil(link):
    a = link()
    a.send(a.address, b"connect")
    take(a)
    turns, stop = [], threading.Event()

    def rival():
        while not stop.wait(0.0001):
            turns.append(None)

    thread, interval = threading.Thread(target=rival), sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        thread.start()
        before = len(turns)
        for _ in range(200):
            a.send(a.address, b"ping")
            while not a.receive():
                pass
        assert len(turns) == before
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        thread.join()


def test_hundreds_of_peers(link):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    hub, context, routers = link(peer_timeout_s=60), zmq.Context(), {}
    try:
        for _ in range(600):
            router = context.socket(zmq.ROUTER)
            router.rcvtimeo = 30_000
            routers[f"127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}"] = router
        for peer in routers:
            hub.send(peer, peer.encode())
        for peer, router in routers.items():
            assert router.recv_multipart() == [hub.address.encode(), peer.encode()]
    finally:
        context.destroy(linger=0)
    assert {lost.peer for lost in take(hub, len(routers))} == set(routers)


def test_local_address_towards_loopback():
    assert local_address_towards("127.0.0.1:5710") == "127.0.0.1"
    assert local_address_towards("name.invalid:1", resolve=lambda _: ["127.0.0.1"]) == "127.0.0.1"
