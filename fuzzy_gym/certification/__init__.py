"""Whether a student keeps its teacher's return, events and limits, with stated confidence."""
