"""Many loads at once, on nodes that are charged for their work. Nothing fails, so none may."""

from kvpeer.lab.simulation.network import Wires
from kvpeer.lab.simulation.timeline import Violation
from kvpeer.lab.simulation.world import World
from tiering import Reason, Remote

# A line costs about ten times what it does on a real core, so a tenth of the loads is as hard.
WIRES = Wires(frame_s=0.0002, block_s=0.00001, line_s=0.5e-6, jitter=0.5)
LOADS = 200
LONGEST_STEP_S = 0.05
# Twice what the costliest burst needs. Work that visits every load on each event is far above it,
# even when it is spread over short steps.
MOST_LINES_PER_LOAD = 8000


def play(world: World) -> None:
    dice = world.dice
    shared = [b"shared.%d" % at for at in range(dice.choice([0, 4, 32]))]
    prompts = [shared + [b"p%d.%d" % (n, at) for at in range(2)] for n in range(LOADS)]
    grants_slots = dice.random() < 0.3
    slots = sum(map(len, prompts))
    server, client = world.start("s", slots), world.start("c", slots, grants_slots=grants_slots)
    if dice.random() < 0.5:
        for keys in prompts:
            server.put(keys)
            client.load(keys, server.address)
    else:
        for number, keys in enumerate(prompts):
            client.claim(Remote(server.address, f"h{number}"), keys)
        world.timeline.run(2.0)
        for number, keys in enumerate(prompts):
            with server.tier.offer(f"h{number}") as offer:
                server.add(offer, keys)
    world.settle()
    for load in client.loads:
        if (result := load.result()).reason is not Reason.COMPLETE:
            raise Violation(f"c: in a burst, a load ended with {result}")
    for engine in (server, client):
        if (step_s := engine.process.longest_step_lines * WIRES.line_s) > LONGEST_STEP_S:
            raise Violation(f"{engine.name}: in a burst, one step took {step_s:.3f} s")
        if (lines := engine.process.meter.lines // LOADS) > MOST_LINES_PER_LOAD:
            raise Violation(f"{engine.name}: in a burst, each load ran {lines} lines")
