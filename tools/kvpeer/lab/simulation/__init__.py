"""Production tiers on a fake clock and network, in one thread. A seed fixes all that happens.

What a seed runs, drawn at random:

    Fleet     2 to 4 nodes; pool and block sizes, timeouts and limits; `verify` on or off; a
              one-sided data plane, or an ordered one in a fifth of the seeds. A third of the
              engines own their pools, as vLLM does: they choose the slots, and answer late.
    Models    In a third of the seeds, each node has two or three, with the same keys and other
              bytes. Their blocks may differ in size, so room changes hands under every fault.
    Work      Puts that evict; pulls from one holder, several, or the fleet; shared and cancelled
              loads; lookups; clears; dials under a second name; hand-offs that are claimed early,
              late, twice or never, and are queued, pushed, released, sealed or aborted.
    Writes    Refused, broken, stalled, throttled or late; flipped, swapped or missing blocks; a
              submit, poll or fence that raises.
    Frames    Dropped, delayed, reordered or duplicated; broken connections.
    Nodes     Freezes, kills, clean exits, restarts, restarts with another layout, and silent
              partitions.
    Attached  Engines that fill slots, and freeze, die before their workers do, or store into slots
              that are not theirs.

Faults that only a checksum can find are injected only when every node verifies. A tenth of the
seeds have no faults. One in a hundred is a burst of 200 pulls or hand-offs, in which each line of
kvpeer that runs costs its node half a microsecond. That is about ten times the real cost, so work
that grows faster than the loads shows as a long step or a false stall.

What it checks, by watching a node's frames, its writes and the bytes in its pool:

    At every step     Nothing raises. Sessions and fetches are within their bounds. The pool's count
                      of taken and pinned slots agrees with a separate ledger. No byte is in use at
                      two block sizes.
    A store, a load   Each block holds exactly the bytes of its key.
    A write reads     The block is still pinned.
    A write lands     The slot is still taken for that key, and has been since the fetch named it.
    Attached engines  A slot that one writes or reads is still taken or pinned for it.
    In a burst        Every load completes, no step takes 50 ms, and no node runs more than 8,000
                      lines for each load.
    A round ends      It ends once, after its last write, and a failure has a reason.
    A deadline        The load or lookup has its result within 0.1 s, or 0.2 s after a freeze ends.
                      A reset takes at most 1.2 s of unfrozen time, unless a poll or a fence raises.
    With no faults    No peer is blamed, and no pull times out.
    After the faults  Every round, offer, pin and quarantine ends. Each node can then load from
                      every other. A peer that kept failing may be skipped for 30 s first.
    At the end        Every node sleeps with no timer set and every table empty, and has had one
                      result for each load.

What it leaves out:

- Threads are steps, so races between real threads are not explored.
- Disks, copies, evacuations, stock vLLM peers, vLLM's scheduler and the host's socket.
- A fault ends an ordered link for good, so those nodes are restarted before the last loads.
- A write that is said to be done, and lands later, is found out only by a checksum. If its round
  was cancelled before one was taken, no receiver could know, and the simulator drops the block.

`kvpeer simulate --help` explains a transcript. To keep a race as a test, stage it on a `World`.
"""
