"""What `a2al.tasks` and `a2al.coalition` share."""
