"""A seeded run of two ranks in which several things go wrong, one after another."""

import numpy as np

from gradvitals import Agent
from gradvitals_protocol.messages import Evidence

STEPS = 460
INCIDENTS = [
    ("exploding_gradients", "critical", 150),
    ("missing_gradients", "warning", 260),
    ("non_finite", "critical", 420),
]


def gradients_at(step, rank):
    dice = np.random.default_rng(step)
    scale = 60 if 150 <= step < 170 else 1
    gradients = {f"layer{i}.weight": dice.normal(0, scale, (4, 4)) for i in range(3)}
    gradients["shard.weight"] = dice.normal(0, scale, (2, 4, 4))[rank]
    if 260 <= step < 320:
        gradients["layer0.weight"] = None
    if step == 420 and rank == 1:
        gradients["shard.weight"][0, 0] = np.nan
    return gradients


def loss_at(step):
    return float(2 + 5 * np.exp(-step / 30) + 0.01 * np.sin(step * 2.1) + 4 * (150 <= step < 170))


def messages_at(peer, step):
    gradients = gradients_at(step, peer.hello.rank)
    return peer.messages(step, gradients, Evidence([1.0]), loss=loss_at(step), learning_rate=0.1, batch=f"b{step}")


def publish(agents, steps=range(STEPS)):
    for step in steps:
        for rank, agent in enumerate(agents):
            agent.publish(step, gradients_at(step, rank), loss=loss_at(step), learning_rate=0.1, batch=f"b{step}")


def train(run, endpoint=None, **options):
    agents = [Agent(run, rank, 2, endpoint=endpoint, sharded="shard.*", **options) for rank in range(2)]
    publish(agents)
    for agent in agents:
        agent.close(60)


def tell(peers, steps=range(STEPS)):
    for step in steps:
        for peer in peers:
            peer.send(*messages_at(peer, step))
