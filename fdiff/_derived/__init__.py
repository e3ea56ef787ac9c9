"""Inverses, games and agents: built on the solvers, and written once for both backends."""

from fdiff._derived.agents import AgentModel, agent, double_agent
from fdiff._derived.games import minimax, saddle_point
from fdiff._derived.inverse import invert

__all__ = ["AgentModel", "agent", "double_agent", "invert", "minimax", "saddle_point"]
