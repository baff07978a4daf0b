"""Training targets on a grid."""
