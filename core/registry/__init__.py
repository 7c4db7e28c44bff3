"""Model versions, the gate that promotes them, and retention."""
