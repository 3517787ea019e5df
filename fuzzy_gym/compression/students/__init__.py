"""Student families: each proposes candidates of growing size."""
