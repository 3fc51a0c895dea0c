"""`drop --list`. `job.py` has the whole story."""
