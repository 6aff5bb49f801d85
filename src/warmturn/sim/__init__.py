"""The routing core and the scheduler in virtual time. Private.

A `simulation` sends turns through a virtual `gateway` to each virtual `worker`. `capacity` judges such a run as a
trial of one load, and `search` runs trials to find the highest load at which a fleet meets its targets.
"""
