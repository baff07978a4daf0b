"""The file reader behind `read_points`, the command line and the playground.

points.py       `read_points`
source.py       a path with its selectors (`frame.npz:points:x,y,z`), and dispatch by suffix
table.py        a file's content, independent of its format
numpy_files.py, raw.py, pcd.py, ply.py, las.py, arrow.py, delimited.py    one reader per format
raw_layout.py   infers the dtype and the column count of headerless binary data
dialect.py      detects the delimiter, the decimal mark and the header of text
records.py      the parts that PCD and PLY share
text_values.py  chooses the dtype of numbers parsed from text
worker.py       the subprocess in which the service reads an upload
optional.py     imports the libraries of the `files` extra
"""

from pointserve.io.points import read_points
from pointserve.io.source import Source
from pointserve.io.table import Table

__all__ = ["Source", "Table", "read_points"]
