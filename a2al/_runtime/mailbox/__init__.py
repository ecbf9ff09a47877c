"""The mailbox in which this node keeps other agents' mail while they are away."""
