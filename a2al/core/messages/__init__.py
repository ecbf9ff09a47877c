"""The formats and rules of notes, chat and contacts. `a2al._runtime.messages` does the I/O for them.

A letter is the unit that an agent's outbox sends: a message (a note or a chat message) or a contact action.
It goes directly to its recipient if it can. Otherwise it is left with holders, which are other nodes: as a
parcel in their mailboxes, or as a small note in the DHT. Start reading at `letters`.

Formats:

- `letters`: letters, receipts and batches, as our nodes send them to each other.
- `headers`: the small map of text that a message may carry.
- `outcomes`: what a recipient says of a message that no consumer will finish.
- `pieces`: the letters that have the parts of a small file.
- `cancelling`: the letter that cancels a message, and the verdicts on it.
- `ttl`: a time to live, on a stream and in a sealed letter.
- `envelopes`: chat and contact actions, as a2ald sends them.
- `notes`: sealing letters into signed, encrypted records, and opening those.
- `mailbox`: the requests that a mailbox answers, and its quotas.
- `inbox_copies`: the parcels in which an agent with no data folder keeps its unfinished messages.

Rules:

- `delivery`: a letter's status, the backlog for one peer, and what is left with holders.
- `departures`: where each letter of an outbox has been sent.
- `mailbox_terms`: whom a named mailbox serves, and its quota.
- `carrying`: which pieces go with the next batch or page.
- `deadlines`: when a time to live runs out, under clocks that may be wrong.
- `retry`: the machine that says when to try a peer directly, and when to use holders.
- `intake`: whether a letter that has arrived is taken.
- `contacts`: the states of a contact, and invites.
- `routes`: the origins that have handled a message, by which strangers' quotas are counted.
- `collection_log`: which parcels a mailbox may have handed out.
- `handover`: how holders copy parcels to each other.
- `copying`, `copy_holders`: the machine that keeps inbox copies with holders, and what it knows of those.
"""
