"""A seller's database. Each function is part of one transaction, and touches a bounded number of rows."""
