"""Keys for a model endpoint, and the pool file that lists several."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, SecretStr

from engine.core.errors import InputError, validated
from engine.core.files import read_records
from engine.core.secrets import keys_in_url

#: The SDK sends no request without a key, and local servers take any.
NO_KEY = "EMPTY"


def _fits_a_header(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("a key can hold only printable ASCII characters")
    return SecretStr(text)


Key = Annotated[SecretStr, AfterValidator(_fits_a_header)]


class Credential(BaseModel):
    api_key: Key
    api_base: str | None = None
    organization: str | None = None

    def secrets(self) -> list[str]:
        key = self.api_key.get_secret_value()
        return [*([] if key == NO_KEY else [key]), *keys_in_url(self.api_base or "")]


def read_pool(path: str) -> list[Credential]:
    pool = []
    for number, record in enumerate(read_records(path), 1):
        pool.append(validated(Credential, record, f"{path}: entry {number}"))
        if not pool[-1].api_key.get_secret_value():
            raise InputError(f"{path}: entry {number}: api_key is empty")
    if not pool:
        raise InputError(f"{path}: the file lists no key")
    return pool
