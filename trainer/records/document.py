"""A versioned JSON file, read and written whole."""

from __future__ import annotations

import json
from typing import Any, ClassVar, Self

import pydantic

from trainer import storage
from trainer.errors import UsageError


class Damaged(UsageError):
    """A file is not what its format says."""


class Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(protected_namespaces=(), allow_inf_nan=False)

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(self.model_dump()))


class Document(Record):
    VERSION: ClassVar[int] = 1
    REMEDY: ClassVar[str] = "Restore it from a copy."

    format_version: int = 1

    def write(self, path: str) -> None:
        # A file name that is not UTF-8 comes out as a JSON escape.
        content = json.dumps(self.to_json(), indent=1, ensure_ascii=False) + "\n"
        storage.store_for(path).write(path, content.encode(errors="backslashreplace"))

    @classmethod
    def read(cls, path: str) -> Self:
        try:
            content = json.loads(storage.read_bytes(path))
            version = content["format_version"]
            if version > cls.VERSION:
                raise UsageError(
                    f"{path} has format version {version}, and this release reads up to "
                    f"{cls.VERSION}. Upgrade resnet-trainer."
                )
            return cls.model_validate(content)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            reason = f"{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}"
        except (ValueError, RecursionError):
            reason = "it is not valid JSON"
        except (KeyError, TypeError):
            reason = "it has no format_version"
        raise Damaged(f"{path} is damaged or of another kind ({reason}). {cls.REMEDY}")

    @classmethod
    def read_if_present(cls, path: str) -> Self | None:
        try:
            return cls.read(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
