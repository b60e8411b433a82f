"""Guessing ahead: several tokens for one read of the weights, and never a different answer.

Start at `speculator.py`. docs/speculation.md has the settings.
"""
