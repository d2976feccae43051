"""Type names that every layer shares."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
#: Rows along the first axis: a NumPy array, or a SciPy CSR array in canonical form.
Table: TypeAlias = Any
#: A model's weights or a gradient: a NumPy array or a torch tensor. Solvers only add and scale it.
Vector: TypeAlias = Any
#: Part of the stored form: built-in types and NumPy arrays alone.
Plain: TypeAlias = dict[str, Any]
