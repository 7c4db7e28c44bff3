"""An attempt is one launch of the runners on all nodes, followed until it ends."""
