"""AIDs, the keys that act for them, and the proofs that say so.

An agent's AID is made from a master key, which signs a proof that an operational key may act for it. Start
with `aid`, and then `keys` and `delegation`. `dating` chooses a proof's date under a wrong clock, `files`
reads and writes key files, `paste_errors` says why pasted text is not one, `signatures` signs content that
users choose, `wallets` has the signatures of Ethereum and Paralism master keys, and `hashes` has the hash
functions.
"""
