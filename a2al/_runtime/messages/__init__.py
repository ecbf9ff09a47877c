"""One agent's notes, chat and contacts. `a2al.core.messages` has their formats and rules.

Start reading at `messaging`, which puts the parts together and tells them of each commit.

What users call:

- `notes_and_chat`, `contacts`: `agent.notes`, `agent.chat(peer)` and `agent.contacts`.
- `drafts`, `outbox`: checking a message; queueing it, and following its `Delivery`.
- `inbox`, `dispatcher`: `agent.inbox`, and handing each message to one consumer.
- `consuming`, `consumers`, `attempts`, `attempt_log`: one call of `inbox.consume`; all of a process's calls,
  and keeping a suspect apart from them; what the store records of each attempt; committing that.
- `cancelling`: `Delivery.cancel`, and the recipient's answer to it.
- `dead_messages`: setting a message aside, and the limit on those.
- `tracing`: the spans of sending and taking a message.
- `messages_admin`: the operations that only the host needs.

What runs in the background:

- `sending`, `direct`: one task for each peer, which empties the outbox; doing that on a connection.
- `store_and_forward`, `depositing`: leaving letters with holders, for a peer that is away.
- `withdrawing`: having holders drop the letters that have been given up.
- `carrying`, `received_files`: sending a small file as pieces ahead of its message, and receiving one.
- `sent_files`: whether each attached file still needs this node.
- `inbound`, `receiving`: taking in letters by whatever path they came; what the transaction does with them.
- `expiry`: ending the messages whose `ttl` has run out.
- `outcomes`: telling a sender that its message is dead or has expired, and hearing the same.
- `polling`, `mailbox_reader`: finding and fetching what holders have for this agent.
- `referrals`, `own_mailboxes`: reading senders' named mailboxes, and checking on this node's.
- `copying`, `restoring`, `copy_client`: with no data folder, keeping copies of the inbox with holders, and
  fetching them in the next run.

What is stored:

- `transactions`: the transaction that all of these use, and the changes that it can make.
- `uploads`: what messages need of their large files' uploads to mailboxes.
- `cancelling_sql`, `deadlines_sql`: the queries of `cancelling` and `expiry`.
- `attachments`: what messages can tell the objects feature.
- `history_sql`, `outbox_sql`, `inbox_sql`, `peers_sql`, `withdrawals_sql`: the queries.

A note is sent by these calls: `Notes.send`, `Outbox.send`, `MessageStore.run`, and after the commit
`Messaging.handle_commit`, `DeliveryManager.handle_commit`, `_PeerSender.handle_work`, `DirectSender.send`.
"""
