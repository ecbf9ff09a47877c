"""An agent's access rules as one value, with the hash of its secret, so that they can move with it."""

from a2al import Agent
from a2al.core.access import Policy

__all__ = ["Policy"]


def policy_of(agent: Agent) -> Policy:
    return agent.access._policy_store.policy


async def replace_policy(agent: Agent, policy: Policy) -> None:
    """All the rules change in one commit."""
    await agent.access._policy_store.change(lambda _: policy)
