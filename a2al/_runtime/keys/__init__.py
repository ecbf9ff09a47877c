"""Agents' keys: their files, storing them, and rotating them.

An AID is made from a master key. The master key signs a delegation, which lets an operational key act for the
AID between two dates. A proof is a delegation in its signed and encoded form.

    identity      the public classes `Identity`, `MasterKey` and `WalletRequest`; start here
    stored_keys   the keys in a node's database, and the master keys in its data folder
    manager       `KeyManager`, which adds, rotates and removes the keys of a node's agents
    redating      `Redater`, which mends proofs that were dated by a wrong clock
    keys_admin    what the `a2al run` host needs beyond the public classes

The formats, and the rules for choosing a date, are in `a2al.core.identity`.
"""
