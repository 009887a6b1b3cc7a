"""Read the named arrays of NumPy, MATLAB and HDF5 files. Pickled objects are never loaded."""

import io
import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any, Literal

import numpy as np

from sarmtl.io.files import File
from sarmtl.io.raster import (
    MAX_CHIP_SAMPLES,
    ArrayRaster,
    BandStack,
    Raster,
    RasterMetadata,
    is_image_shape,
)

HDF5_SUFFIXES = {".h5", ".hdf5", ".he5"}
ARRAY_SUFFIXES = {".mat", ".npz", *HDF5_SUFFIXES}
MAX_STACK_SAMPLES = 8 << 30  # The maximum sample count of a file that contains many chips.

_MAX_BUFFERED_BYTES = 16 << 20
_MATLAB_HDF5_SIGNATURE = b"MATLAB 7.3"


class _MappedArray:
    """A `.npy` file that is memory-mapped for each window, so that its pages are released."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.shape, is_fortran_order, self.dtype = _read_npy_header(stream)
        self._offset = stream.tell()
        self._order: Literal["C", "F"] = "F" if is_fortran_order else "C"
        if self.dtype.hasobject:
            raise ValueError(
                "contains Python objects, which need allow_pickle and are never loaded"
            )

    def __getitem__(self, index: Any) -> np.ndarray:
        array = np.memmap(self._stream, self.dtype, "r", self._offset, self.shape, self._order)
        return np.asarray(array[index])


def _open_seekable(file: File) -> IO[bytes]:
    """Return a stream with fast random access. A large zip member is copied to a temporary file."""
    if file.size <= _MAX_BUFFERED_BYTES:
        return io.BytesIO(file.read())
    if not file.member:
        return file.open()
    copy = tempfile.TemporaryFile()  # noqa: SIM115  The arrays read from it keep it open.
    with file.open() as member:
        shutil.copyfileobj(member, copy)
    copy.seek(0)
    return copy


def _read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def _is_matlab_hdf5(file: File) -> bool:
    return file.suffix == ".mat" and file.read(16).startswith(_MATLAB_HDF5_SIGNATURE)


def _flatten_structs(variables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield MATLAB variables, with each field of a struct named `struct.field`."""
    for name, value in variables.items():
        if isinstance(value, Mapping):
            yield from _flatten_structs(value, f"{prefix}{name}.")
        elif not name.startswith("__"):
            is_cell_array = isinstance(value, list)
            yield prefix + name, np.asarray(value, object if is_cell_array else None)


def _check_sample_count(shapes: list[tuple[int, ...]], max_sample_count: int) -> None:
    if sum(map(math.prod, shapes)) > max_sample_count:
        raise ValueError(f"contains more than the limit of {max_sample_count:,} numbers")


def _list_npz_shapes(stream: IO[bytes]) -> list[tuple[int, ...]]:
    with zipfile.ZipFile(stream) as archive:
        return [_read_npy_header(archive.open(name))[0] for name in archive.namelist()]


def open_arrays(file: File, max_sample_count: int = MAX_STACK_SAMPLES) -> dict[str, Any]:
    """Return each array of `file` by name. The array of a `.npy` file has an empty name.

    HDF5 arrays and large `.npy` arrays are read only when they are sliced.

    Raises:
        ValueError: If the arrays that must be loaded hold more than `max_sample_count` numbers.
    """
    stream = _open_seekable(file)
    if file.suffix in HDF5_SUFFIXES or _is_matlab_hdf5(file):
        from sarmtl.io.hdf5 import open_hdf5_arrays  # GPU containers may lack h5py.

        return open_hdf5_arrays(stream, is_matlab=file.suffix == ".mat")
    if file.suffix == ".npy":
        if isinstance(stream, io.BytesIO):
            return {"": np.lib.format.read_array(stream, allow_pickle=False)}
        return {"": _MappedArray(stream)}
    with stream:
        if file.suffix == ".mat":
            from scipy.io import loadmat, whosmat  # SciPy is slow to import.

            _check_sample_count([shape for _, shape, _ in whosmat(stream)], max_sample_count)
            return dict(_flatten_structs(loadmat(stream, simplify_cells=True)))
        _check_sample_count(_list_npz_shapes(stream), max_sample_count)
        stream.seek(0)
        with np.load(stream, allow_pickle=False) as archive:
            return dict(archive)


def list_array_shapes(file: File) -> list[tuple[int, ...]]:
    """Return the shape of each array in `file`, from headers unless it has MATLAB structs."""
    if file.suffix == ".npy":
        with file.open() as stream:
            shape, _, _ = _read_npy_header(stream)
        return [shape]
    if file.suffix == ".npz":
        with _open_seekable(file) as stream:
            return _list_npz_shapes(stream)
    if file.suffix == ".mat" and not _is_matlab_hdf5(file):
        from scipy.io import whosmat

        with _open_seekable(file) as stream:
            variables = whosmat(stream)
        if all(matlab_class != "struct" for _, _, matlab_class in variables):
            return [shape for _, shape, _ in variables]
    return [array.shape for array in open_arrays(file).values()]


def _create_raster(name: str, array: Any) -> Raster:
    raster = ArrayRaster(array, nodata=getattr(array, "nodata", None))
    description = f"{name} {getattr(array, 'unit', '')}".strip()
    raster.metadata = RasterMetadata((description,) * raster.band_count)
    return raster


def open_array_raster(file: File, variable: str | None) -> Raster:
    """Open the image in a file of arrays.

    In an HDF5 product, the largest arrays are the image's bands, and the others are annotations.
    In any other file, `variable` must choose between several images.

    Args:
        file: A `.npy` file, or one with a suffix in `ARRAY_SUFFIXES`.
        variable: The array's name, with or without the groups or structs that contain it.
    """
    arrays = open_arrays(file, MAX_CHIP_SAMPLES)
    if file.suffix == ".npy":
        return ArrayRaster(arrays[""])
    names = [name for name, array in arrays.items() if is_image_shape(array.shape)]
    if not names:
        raise ValueError("contains no array that could be an image")
    if variable is not None and variable in names:
        matches = [variable]
    elif variable is not None:
        matches = [name for name in names if name.endswith((f"/{variable}", f".{variable}"))]
    elif file.suffix in HDF5_SUFFIXES:
        largest_shape = max((arrays[name].shape for name in names), key=math.prod)
        band_names = [name for name in names if arrays[name].shape == largest_shape]
        return BandStack([_create_raster(name, arrays[name]) for name in band_names])
    else:
        matches = names
    if len(matches) != 1:
        raise ValueError(
            f"any of {', '.join(names)} could be the image; choose with data.variable=NAME"
        )
    return _create_raster(matches[0], arrays[matches[0]])
