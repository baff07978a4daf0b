"""The bounding volume hierarchy that the neighbor searches and the box searches share."""
