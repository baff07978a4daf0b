from mx_driving import _C
from mx_driving.binding import inject_fault

__all__ = ["_C"]

print("the SDK prints on import")
inject_fault("import")
