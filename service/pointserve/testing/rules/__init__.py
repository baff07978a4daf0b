"""The comparison rules that declarations name, as `Comparison("module.function")`.

A rule takes a `Case` and yields a `Finding` for each output that needs more than `compare_rows`.
`case.actual` can lack any output. Rules do not import an operator's implementation, so a fault in
it cannot make a difference appear borderline.
"""
