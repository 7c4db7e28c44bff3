"""Starts and follows attempts. An attempt is one launch of the runners on all nodes."""
