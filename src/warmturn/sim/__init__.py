"""The routing core and the scheduler in virtual time, and the search for the best layout. Private.

A `simulation` sends turns through a virtual `gateway` to each virtual `worker`. `capacity` runs such trials to find the
highest load that a fleet meets its targets at. With that, `planner` ranks layouts and `sizing` finds the fewest GPUs.
"""
