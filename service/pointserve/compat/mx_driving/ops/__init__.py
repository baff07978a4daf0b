"""`mx_driving.ops`. modules.toml maps each of its original submodules to one of these."""
