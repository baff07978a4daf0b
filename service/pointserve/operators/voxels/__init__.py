"""From points to the cells of a grid."""
