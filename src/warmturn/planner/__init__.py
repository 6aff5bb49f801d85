"""`plan`: which layouts to try, what to buy, and the fleet to launch. Private.

It answers two questions. `budget` ranks the layouts of so many GPUs, with `ranker`. `purchase` finds the fewest GPUs
for a load, with `sizer`. Both narrow their search with `estimator`, and then simulate.
"""
