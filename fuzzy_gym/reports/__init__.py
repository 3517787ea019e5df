"""Pictures of a policy, `report.html`, and the pictures and videos of replayed episodes."""
