"""A pass: units that ranks claim, work on and commit. What the work is, this package does not know.

A command writes a `Pass` (`passes.py`) for each kind of its work, and a function that leads the job. `run_job` in
`job.py` calls that function on rank 0, with a `Leader` (`leader.py`) that runs passes on all ranks.
"""
