"""The workers' side: from a claimed unit to batches of uint8 pixels."""
