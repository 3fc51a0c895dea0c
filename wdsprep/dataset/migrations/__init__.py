"""All that is known of format 1 and of earlier releases."""
