"""`mx_driving.modules`: the layers."""
