"""`make gpu-report`: all that one card can tell about wdsprep, in under eight minutes and with no network."""
