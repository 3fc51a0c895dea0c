"""`encode OLD --out NEW`: new columns for prepared datasets, which are called the new one's parents.

parents --compute--> the new columns, by KEY --copy--> shards with the kept and the new columns, in the parents' order

`DeriveJob.lead` in `job.py` is the whole story.
"""
