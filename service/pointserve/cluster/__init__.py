"""The service on Ray Serve, which schedules, scales and replaces its replicas."""
