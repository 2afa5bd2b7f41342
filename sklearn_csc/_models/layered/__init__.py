"""Several layers: the network, its links, its features, and its pursuits."""
