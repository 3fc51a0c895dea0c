"""`add` and `drop`, which change a dataset in place. Each such change is a revision.

current version --revise each shard--> new tars, put aside --commit--> new plan and manifest --> tars moved into place

Nothing that the manifest names is touched before the commit, and plan/revision.py says what happens after it.
"""
