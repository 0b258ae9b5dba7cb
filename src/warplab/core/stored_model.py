"""The base class of the typed contents of warplab's JSON files."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from warplab.core.errors import WarplabError


class StoredModel(BaseModel):
    """A JSON object with typed attributes. A field's alias is its key in the file.

    Only fields that were passed or assigned are written, so to change a list or a dict that has its
    default value, assign a new one. Unknown keys are preserved.
    """

    model_config = ConfigDict(
        extra="allow", validate_by_name=True, validate_assignment=True, defer_build=True
    )

    @classmethod
    def from_stored(cls, stored: object, path: Path | str) -> Self:
        """Validate `stored`, the parsed JSON of the file `path`, which only the error names."""
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"])) or "top level"
            raise WarplabError(
                f"{path} is damaged ({key}: {first_error['msg']}); restore or recreate it."
            ) from None

    def to_stored(self) -> dict[str, Any]:
        """Return the JSON object, with the stored keys."""
        return self.model_dump(by_alias=True, exclude_unset=True)
