"""What a run is going to do: settings, cases and stages. Plain data that the run folder and workers share."""

from .model import FORMAT_VERSION, VARIABLES, Case, Plan, Role, Server, Settings, Stage

__all__ = ["FORMAT_VERSION", "VARIABLES", "Case", "Plan", "Role", "Server", "Settings", "Stage"]
