"""Reading a `.zst` file. The library's own reader takes a file that is cut short for one that has ended."""

import io
from typing import IO, Any

_LARGEST_WINDOW = 1 << 31  # what `zstd --long=31` writes
_PACKED_BYTES_AT_ONCE = 1 << 12  # which can unpack to 128 MiB


class ZstandardReader(io.RawIOBase):
    def __init__(self, packed: IO[bytes]) -> None:
        self._packed = packed
        try:
            import zstandard
        except ImportError:
            raise OSError("Zstandard needs a package: install accel's extra 'corpora'") from None
        self._error = zstandard.ZstdError
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
        self._frame = self._decompressor.decompressobj()
        self._unpacked = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._unpacked.readinto(buffer)):
            if not self._unpack_more():
                break
        return size

    def _unpack_more(self) -> bool:
        if self._frame.eof:
            packed = self._frame.unused_data or self._packed.read(_PACKED_BYTES_AT_ONCE)
            if not packed:
                return False
            self._frame = self._decompressor.decompressobj()
        else:
            packed = self._packed.read(_PACKED_BYTES_AT_ONCE)
            if not packed:
                raise EOFError("the compressed file is cut short")
        try:
            self._unpacked = io.BytesIO(self._frame.decompress(packed))
        except self._error as error:
            raise OSError(str(error)) from None
        return True
