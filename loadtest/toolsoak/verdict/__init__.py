"""Figures and the verdict, as pure functions of a run folder."""
