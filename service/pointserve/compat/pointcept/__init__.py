"""What Pointcept's models import besides spconv, torch_scatter and torch_cluster."""
