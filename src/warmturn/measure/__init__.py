"""Sending a workload and writing down what happened. Private.

A trace becomes a `workload`, whose `schedule` says which turn is due when. `replay` sends each through the `client`,
and writes `records`, of which `summary` makes the figures. A simulation drives the same schedule in virtual time.
"""
