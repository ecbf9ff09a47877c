"""Mutually verified QUIC: one machine, `QuicEndpoint`, and the connections and streams that it owns."""
