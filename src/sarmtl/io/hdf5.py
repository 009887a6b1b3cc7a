"""Read the arrays of HDF5 files, including MATLAB's format 7.3, with h5py."""

from typing import IO, Any

import h5py
import numpy as np


def _read_attribute(dataset: h5py.Dataset, name: str) -> Any:
    values = np.ravel(dataset.attrs.get(name, [])).tolist()
    value = values[0] if values else None
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class Hdf5Array:
    """An HDF5 data set that is read when it is sliced. Two-field records are complex numbers.

    Attributes:
        unit: Its `units` attribute, or empty.
        nodata: Its `_FillValue` attribute, if that is a real number.
    """

    def __init__(self, dataset: h5py.Dataset, *, is_matlab: bool) -> None:
        """Read the attributes of `dataset`.

        Args:
            dataset: The open data set.
            is_matlab: True if its axes are stored in reverse order, as MATLAB stores them.
        """
        self._dataset = dataset
        self._is_matlab = is_matlab
        self._is_complex_record = len(dataset.dtype.names or ()) == 2
        self.shape: tuple[int, ...] = dataset.shape[::-1] if is_matlab else dataset.shape
        self.dtype = np.dtype(np.complex64) if self._is_complex_record else dataset.dtype
        self.unit = _read_attribute(dataset, "units") or ""
        fill_value = _read_attribute(dataset, "_FillValue")
        self.nodata = fill_value if isinstance(fill_value, int | float) else None

    def __getitem__(self, index: tuple[slice | int, ...]) -> np.ndarray:
        """Read the slice `index` from the file."""
        if self._is_matlab:
            index = index[::-1]
        values = np.asarray(self._dataset[index])
        if self._is_complex_record:
            real, imaginary = (values[field] for field in self._dataset.dtype.names)
            values = real + imaginary * np.complex64(1j)
        return values.T if self._is_matlab else values


def _read_matlab_strings(dataset: h5py.Dataset) -> np.ndarray:
    """Return the rows of a MATLAB character array, or of all those in a cell array."""
    if _read_attribute(dataset, "MATLAB_class") == "char":
        return np.array(["".join(map(chr, codes)) for codes in np.atleast_2d(dataset[()]).T])
    cells = (dataset.file[reference] for reference in dataset[()].ravel())
    texts = (cell for cell in cells if _read_attribute(cell, "MATLAB_class") == "char")
    return np.array([row for text in texts for row in _read_matlab_strings(text)])


def open_hdf5_arrays(stream: IO[bytes], *, is_matlab: bool) -> dict[str, Any]:
    """Return each data set that is stored in the file itself, by its path."""
    arrays: dict[str, Any] = {}

    def add_array(name: str, node: h5py.HLObject) -> None:
        # MATLAB's internal groups, such as `#refs#`, have names that start with `#`.
        if not isinstance(node, h5py.Dataset) or name.startswith("#") or node.shape is None:
            return
        if node.external or node.is_virtual:  # These could refer to any other file.
            return
        if is_matlab and _read_attribute(node, "MATLAB_class") in ("char", "cell"):
            arrays[name] = _read_matlab_strings(node)
        else:
            arrays[name] = Hdf5Array(node, is_matlab=is_matlab)

    h5py.File(stream, "r").visititems(add_array)
    return arrays
