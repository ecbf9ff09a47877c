"""What a2ald's interface shows and the public API does not. No other part of the host reaches inside."""
