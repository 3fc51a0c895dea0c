"""The caches of musubi-tuner and sd-scripts, on which those trainers run without any picture.

demands.py   what a trainer's own caching script would give, and the refusal of a dataset that cannot give that
refusals.py  the `encode` command that makes a dataset which can
items.py     a sample as the trainer's items, each of which has one picture and one caption
cache.py     the folders, the dataset file and the printed command
musubi.py and sd_scripts.py   each trainer's models, and the names in its files
"""
