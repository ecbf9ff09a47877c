"""One SQLite file: the database and its schema, and a module of queries for each feature."""
