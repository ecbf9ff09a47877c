"""The seller's side. Start at `seller`, which declares services and puts the other parts together.

- `intake` gives quotes and accepts orders.
- `runner` runs the handlers of accepted tasks, and settles their payments.
- `delivery` hands each outcome to its buyer.
- `shop` is an open seller as its owner sees it.
- `context` is what these parts share.

What is for sale is in `a2al.tasks._services`, the SQL is in `a2al.tasks._db`, and the HTTP routes and MCP
tools are in `a2al.tasks._web`.
"""
