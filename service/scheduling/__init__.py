"""Decides when work runs, and on which thread."""
