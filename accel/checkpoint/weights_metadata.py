"""What the header of a `best.safetensors` says of the base that it leaves weights to, and of its adapter."""

import json
from pathlib import Path

from pydantic import BaseModel

from accel.checkpoint.adapter import Adapter
from accel.checkpoint.base import BaseRecord
from accel.checkpoint.safetensors_file import read_metadata
from accel.common.errors import CheckpointError
from accel.common.files import parse_record

FORMAT_VERSION = 1
_KEY = "accel_adaptation"


class Adaptation(BaseModel):
    format_version: int = FORMAT_VERSION
    base: BaseRecord | None = None
    adapter: Adapter | None = None

    def to_metadata(self) -> dict[str, str]:
        return {_KEY: self.model_dump_json()} if self.base or self.adapter else {}

    @staticmethod
    def of_file(path: Path) -> "Adaptation":
        text = read_metadata(path).get(_KEY)
        if text is None:
            return Adaptation()
        try:
            data = json.loads(text)
        except (ValueError, RecursionError):
            raise CheckpointError(f"{path}: is corrupt: the description of its adapter is not JSON.") from None
        return parse_record(Adaptation, data, path, "description of an adapter", FORMAT_VERSION)
