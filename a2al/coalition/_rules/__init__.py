"""The draft's rules, as a pure fold over the log. Hosts and members run this same code.

Start at `chain`, which checks each envelope and appends it.

- `transitions` has the rule for each type of message.
- `state` has what the log has established, which those rules change.
- `view` turns that into the public `State`.
- `messages` has the envelope and the payloads, `results` the five kinds of result, and `cards` Agent Cards.
- `values` has the keys, ids and times that all those are made of.

A record here is an item of the coalition's log, as the wire calls it, and not a record of the DHT.
"""
