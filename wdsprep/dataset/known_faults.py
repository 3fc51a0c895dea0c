from wdsprep.dataset.migrations.runs import IMAGE_POSITIONS, as_made_today, how_to_mend, known_faults

__all__ = ["IMAGE_POSITIONS", "as_made_today", "how_to_mend", "known_faults"]
