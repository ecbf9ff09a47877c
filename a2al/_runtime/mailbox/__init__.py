"""The mailbox in which this node holds other agents' mail while they are away.

`server` answers senders, recipients and other holders, and is the place to start reading. `deposit` stores
a sender's parcels within the quotas, `handover` copies them to other nodes, and `mailbox_sql` has the
queries. `named` is the other end: it reaches the mailboxes that users have named.

The protocol and the rules are in `a2al.core.messages`, in `mailbox`, `mailbox_terms` and `handover`.

`file_server` keeps large files, by the protocol in `a2al.core.messages.mailbox_files`. It uses `file_folder`,
`files_sql` and `piece_reader`.
"""
