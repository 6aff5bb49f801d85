"""The routing core and the scheduler in virtual time. Private.

A `simulation` sends turns through a virtual `gateway` to each virtual `worker`. `capacity` runs such trials to find the
highest load at which a fleet meets its targets, and `search` repeats that on several seeds.
"""
