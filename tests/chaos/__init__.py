"""Kills consumers, workers and servers at random while events flow, then audits the effects."""
