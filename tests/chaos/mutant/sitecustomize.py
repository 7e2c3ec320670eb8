"""Takes one safeguard out of every Python process that has this folder on its PYTHONPATH."""

import os


def quarantine():
    """An abandoned round's slots are freed at once."""
    from p2p.core.client.round import TRANSITIONS, ClientState, Event

    TRANSITIONS[ClientState.FETCHING, Event.GAVE_UP] = ClientState.SETTLED


def fence():
    """The fence reports success, and leaves the old window open."""
    from transports.nixl import NixlTransport

    start = NixlTransport.start

    def start_for_good(self, wake):
        endpoint = start(self, wake)
        self.fence_window = lambda: endpoint
        return endpoint

    NixlTransport.start = start_for_good


def revocation():
    """A ticket stays good after its round."""
    from transports.plane import DataPlane

    DataPlane.revoke = lambda self, ticket: None


def cover():
    """The fence destroys the agent, and leaves the window's addresses on the pool."""
    from transports.nixl.window import Window

    Window.cover = lambda self: None


def checksum():
    import p2p.driver

    p2p.driver.on_the_wire = lambda sums: bytes(8 * len(sums))


def finalize_once():
    """A failed write ends its round there and then, and the round's own ending follows."""
    from p2p.core.messages import TransferDone
    from p2p.core.server.round import ServerRound
    from transports import Outcome

    completed = ServerRound.completed

    def end_and_complete(self, slice, completion):
        if completion.outcome is not Outcome.DONE:
            self.session.send(TransferDone(self.id, False, self.seq))
        completed(self, slice, completion)

    ServerRound.completed = end_and_complete


def handle_release():
    from transports.nixl.agent import Agent

    Agent.release = lambda self, handle: None


def sound_disk():
    """A block that is read from the disk changes after it has been checked."""
    from tiering.store.disk.store import DiskBlocks

    read = DiskBlocks.read

    def read_and_spoil(self, keys, into):
        is_good = read(self, keys, into)
        self._pool.memory[into[-1], -1] ^= 1
        return is_good

    DiskBlocks.read = read_and_spoil


def whole_evacuation():
    """An evacuation counts its blocks as given, and sends none."""
    from tiering.moving.mover import Mover

    def count(self, page, receivers, moved):
        moved.copied += len(page.entries)

    Mover.give = count


globals()[os.environ["REMOVED_SAFEGUARD"]]()
