"""evalguard for Inspect AI: the `evalguard` sandbox, and the `attempts` scorer."""

from .agent import AgentError
from .sandbox import GuardedSandbox
from .scorer import attempts

__all__ = ["AgentError", "GuardedSandbox", "attempts"]
