"""Reads what users bring: data, which becomes shards, code and pretrained weights."""
