"""Files on HTTP servers and on the Hugging Face Hub."""
