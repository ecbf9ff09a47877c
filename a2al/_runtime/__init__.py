"""The running node: `Node`, `Agent`, and a package for each of their features.

Start with `node` and `agent`, which are the public classes. Then read `startup`, which builds what a node's
agents share, and `agent_services`, which builds what each has to itself.

In this list, a module imports only those below it. An import contract in `pyproject.toml` checks that.

    node_admin, network_admin   what the `a2al run` host needs beyond the public API
    a2ald_import/               bringing in an a2ald's data folder
    node                        `Node`
    sharing/                    a node that several processes share
    running                     a node from when it has opened until it closes
    status                      the values that describe a node
    registry                    the list of a node's agents: loading, adding and removing them
    agent                       `Agent`
    agent_services              building one agent's features, and connecting them to the node
    startup, backup             opening and closing a node, and copying its data folder
    gauges                      reading a node's connections, peers and queues, for its metrics
    schema                      the database's tables
    rooms/                      logs that several agents share
    messages/                   notes, chat, contacts, the outbox and the inbox
    objects/                    files that are named by their hash
    service/                    serving and calling, and who may call
    directory/                  listings, profiles and custom records in the DHT
    mailbox/                    the mail that this node holds for other agents
    keys/                       identities, their files, and rotation
    forwarded                   what a feature needs to know of a call from another process
    agent_store                 transactions on one agent's data
    events                      the events that those store
    context                     who an agent is, and whether it may act now
    clock                       the wall clock, and how far peers confirm it

A feature keeps its own SQL. Its `*_admin` module, if it has one, is the only part that the host may import.
"""
