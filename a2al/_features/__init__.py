"""What agents do, with one owner for each feature."""
