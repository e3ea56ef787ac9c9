"""Rational agents: infer the state from an observation, then choose the best action."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from fdiff._derived.backend import ACCURACY, Tree, adapter, check_functions, only
from fdiff._derived.inverse import invert


class AgentModel(NamedTuple):
    """What an agent believes.

    `world(state, action)` is the next state, `perceive(state)` an observation from which the state
    can be recovered, and `reward(observation)` the number to maximise.
    """

    world: Callable
    perceive: Callable
    reward: Callable


def agent(
    model: AgentModel,
    observation: Tree,
    *,
    action0: Tree = 0.0,
    state0: Tree = 0.0,
    backend: ModuleType | None = None,
    **options: Any,
) -> Tree:
    """The action with the greatest reward, from the state that explains `observation`.

    >>> model = AgentModel(lambda s, a: s + a, lambda s: s, lambda o: -((o - 1) ** 2))
    >>> round(float(agent(model, 2.0)), 9)
    -1.0

    The searches start from `action0` and `state0`. `options` go to the `argmax` over actions; the
    inference of the state shares the tolerances and `max_steps`.
    """
    _check_model("agent", "model", model)
    ad = adapter("agent", backend)
    infer = invert(model.perceive, state0, backend=backend, **only(options, *ACCURACY))
    # With full_output nothing may raise, so the inference has to fail inside the solve.
    known = None if options.get("full_output") else infer(observation)

    def reward(action: Tree) -> Tree:
        state = infer(observation) if known is None else known
        return model.reward(model.perceive(model.world(state, action)))

    return ad.argmax(reward, action0, **options)


def double_agent(
    own: AgentModel,
    other: AgentModel,
    other_perceives: Callable,
    observation: Tree,
    *,
    action0: Tree = 0.0,
    state0: Tree = 0.0,
    backend: ModuleType | None = None,
    **options: Any,
) -> Tree:
    """The best action, given that a second agent observes the new state and replies.

    The second agent sees `other_perceives(state)` and decides by its model `other`, right or wrong.
    Its reply then takes effect through `own.world`.

    >>> same = lambda s: s
    >>> own = AgentModel(lambda s, a: s + a, same, lambda o: -((o - 1) ** 2))
    >>> other = AgentModel(lambda s, a: s + 2 * a, same, lambda o: -((o - 5) ** 2))
    >>> round(float(double_agent(own, other, same, 2.0)), 9)
    -5.0

    Both act in one space, so `action0`, `bounds` and `eq` hold for both; so do the tolerances,
    `max_steps`, `method` and `check`.
    """
    _check_model("double_agent", "own", own)
    _check_model("double_agent", "other", other)
    check_functions("double_agent", other_perceives=other_perceives)
    adapter("double_agent", backend)
    decide = partial(agent, action0=action0, state0=state0, backend=backend)
    shared = only(options, *ACCURACY, "method", "check", "bounds", "eq")

    def world_with_reply(state: Tree, action: Tree) -> Tree:
        state = own.world(state, action)
        return own.world(state, decide(other, other_perceives(state), **shared))

    return decide(AgentModel(world_with_reply, own.perceive, own.reward), observation, **options)


def _check_model(who: str, name: str, model: object) -> None:
    if not isinstance(model, AgentModel):
        raise TypeError(f"{who}: {name} must be an AgentModel, not {type(model).__name__}")
    check_functions(who, **{f"{name}.{field}": f for field, f in model._asdict().items()})
