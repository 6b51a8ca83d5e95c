"""Triton kernels. Each serves all of a call's tables, of any dims, in one launch.

Axis 1 of a grid is the job, and axis 0 its tiles. Sums are taken in the host's order, nothing is
fused, and division and roots are correctly rounded, so the results are the host's.
Triton gives annotations a meaning of its own, so only those that it needs are there.
"""
