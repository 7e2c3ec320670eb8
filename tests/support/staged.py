"""Races that real processes meet only by luck, staged exactly on the simulated network."""

from textwrap import dedent

from kvpeer.lab.simulation.transcript import message_type

KEYS = [b"k%d" % n for n in range(4)]
OTHER_KEYS = [b"o%d" % n for n in range(4)]


def story(world):
    """Messages, faults, fences and results since the last call, but for signs of life."""
    lines = []
    for _, node, verb, subject in world.timeline.entries:
        if verb.startswith("sends") and message_type(subject) != "working":
            lines.append(f"{node} → {verb.split()[1].removesuffix(':1')}  {message_type(subject)}")
        elif verb == "FAULT":
            lines.append(f"{node} suffers {subject}")
        elif verb.startswith("fences"):
            lines.append(f"{node} fences")
        elif verb.startswith("ends load"):
            lines.append(f"{node} has {subject.usable} blocks: {subject.reason}")
    world.timeline.entries.clear()
    return lines


def expect(world, transcript):
    world.drain()
    assert story(world) == dedent(transcript).strip().splitlines()


def acquainted(world, **options):
    """A server that holds KEYS and a client, with a session between them."""
    s, c = world.start("s", **options), world.start("c", **options)
    s.put(KEYS)
    c.lookup(KEYS, s.address)
    world.drain()
    story(world)
    return s, c
