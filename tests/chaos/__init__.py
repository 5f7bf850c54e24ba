"""Kills, freezes and cuts off processes while events flow, then audits the effects."""
