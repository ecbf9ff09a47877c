"""A seller's database, `tasks.db`.

- `schema` has the tables.
- `queue` has the tasks, and every step from accepting one to its end. Start there.
- `quotas` has the open quotes, and the daily counts that limit what is accepted.
- `shop` has the ledger, the API keys, and whether the seller is paused.

Each function is part of one transaction. A `checked_*` view is its table with each row's checksum verified as
it is read.
"""
