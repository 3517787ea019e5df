"""Whether a student keeps its teacher's return, endings and limits, with stated confidence."""
