"""A pair of agents: a firm chooses its output, knowing that a rival will see it and reply.

The leader can make its output look larger than it is. What is that bluff worth?
Run it with `python -m examples.agents [PLOT.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import fdiff

EMPTY = np.zeros(2)  # the state of the market is the last two outputs, oldest first


def produce(market, output):
    return jnp.array([market[1], output])


def profits(market):
    price, unit_cost = 10 - market.sum() ** 2 / 10, 1
    return market * (price - unit_cost)


as_it_is = lambda market: market
leader = fdiff.AgentModel(produce, as_it_is, reward=lambda market: profits(market)[0])
rival = fdiff.AgentModel(produce, as_it_is, reward=lambda market: profits(market)[1])


def play(bluff):
    """Both outputs, if the rival sees the leader's as `bluff` times its size and believes it."""
    looks = lambda market: bluff * market
    first = fdiff.double_agent(leader, rival, looks, EMPTY, action0=1.0, state0=EMPTY)
    market = produce(EMPTY, first)
    return produce(market, fdiff.agent(rival, looks(market), action0=1.0, state0=EMPTY))


def worth(bluff):
    """The slope of the leader's profit in the bluff, and both outputs."""
    outcome = lambda market: (profits(market)[0], market)
    return fdiff.grad(lambda b: outcome(play(b)), has_aux=True, mode="forward")(bluff)


def plot(bluffs, markets, slopes, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.plot(bluffs, markets, label=["leader", "rival"])
    right.plot(bluffs, slopes)
    left.set(xlabel="bluff", ylabel="output")
    right.set(xlabel="bluff", ylabel="d (leader's profit) / d bluff")
    left.legend()
    figure.savefig(path)


def main(path="agents.png"):
    bluffs = np.linspace(0.6, 1.2, 13)
    slopes, markets = jax.device_get(fdiff.checked(jax.jit(jax.vmap(worth)))(bluffs))
    for row in list(zip(bluffs, *markets.T, slopes))[::4]:
        print("bluff {:.1f}: outputs {:.3f} and {:.3f}, d profit / d bluff {:.3f}".format(*row))
    plot(bluffs, markets, slopes, path)
    return bluffs, markets, slopes


if __name__ == "__main__":
    main(*sys.argv[1:])
