"""The mailbox in which this node holds other agents' mail while they are away.

`server` answers senders, recipients and other holders, and is the place to start reading. `handover` copies
the mail to other nodes, and `mailbox_sql` has the queries. The protocol and the rules are in
`a2al.core.messages.mailbox` and `a2al.core.messages.handover`.
"""
