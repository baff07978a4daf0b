"""The small tensor operators that pipelines need between the others."""
