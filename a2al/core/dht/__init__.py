"""The Kademlia network: its formats, and one machine, `Dht`, with the parts that it is made of."""
