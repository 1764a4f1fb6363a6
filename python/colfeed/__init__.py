"""SQL over wide CSV files, straight into tensors.

loader = colfeed.Loader(sql, tables={"data": "dataset.csv"}, batch_size=100, shuffle=True)
for batch in loader:
    loss = criterion(net(batch["features"]), batch["label"])
"""

from ._errors import ColfeedWarning, DataError, DeviceError, Error, IoError, SettingError, SqlError
from ._facts import Column, Finding, Stats, Vocabulary
from ._loader import Loader
from ._native import VERSION as __version__
from ._native import Fit
from ._query import Query, check, export, query
from ._ragged import Ragged, keyed_jagged
from ._summary import ColumnSummary, Histogram, Summary
from ._transform import Transform

__all__ = [
    "ColfeedWarning",
    "Column",
    "ColumnSummary",
    "DataError",
    "DeviceError",
    "Error",
    "Finding",
    "Fit",
    "Histogram",
    "IoError",
    "Loader",
    "Query",
    "Ragged",
    "SettingError",
    "SqlError",
    "Stats",
    "Summary",
    "Transform",
    "Vocabulary",
    "__version__",
    "check",
    "export",
    "keyed_jagged",
    "query",
]

# Report each name as defined in `colfeed`, so that pickles and tracebacks do not name a private module.
for _name in set(__all__) - {"__version__", "Fit"}:
    globals()[_name].__module__ = __name__
