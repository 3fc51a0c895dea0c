"""Each stage of wdsprep beside its baseline, in one run. `make bench` starts it."""
