"""The passes in which captioners write their texts, before the ordinary pass takes them by KEY."""
