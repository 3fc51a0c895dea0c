"""`wdsprep remix`: a new dataset from the samples of complete ones, with no model.

datasets --survey--> facts about each sample --decide--> index --copy--> shards + receipts

`RemixJob.lead` in `job.py` is the whole story.
"""
