"""The endpoint, region, account and credentials with which obstore reaches S3 and Azure Blob Storage."""

import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Self
from urllib.parse import urlsplit

lazy from botocore import UNSIGNED
lazy from botocore.config import Config
lazy from botocore.credentials import Credentials
lazy from botocore.session import Session
lazy from pyarrow import fs as arrow_fs

from eadrm_dist.errors import StoreError, import_optional_dependency

S3_SCHEMES = ("s3", "s3a")
AZURE_SCHEMES = ("az", "azure", "abfs", "abfss", "adl")
S3_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")  # obstore reads these itself
AZURE_ACCOUNT_VARIABLE = "AZURE_STORAGE_ACCOUNT_NAME"
CREDENTIALS_LIFETIME = timedelta(minutes=10)  # botocore renews temporary credentials 15 minutes before they expire
NO_CREDENTIALS_MESSAGE = (
    "No AWS credentials were found, and without them only a public bucket can be read. "
    "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or run `aws configure`."
)


class AwsProfile:
    """An obstore credential provider that uses botocore. It is pickled empty, so each worker finds its own."""

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    @cached_property
    def session(self) -> Session:
        """The botocore session for this process's environment and `~/.aws`."""
        return import_optional_dependency("botocore.session", "cloud").get_session()

    @cached_property
    def credentials(self) -> Credentials | None:
        """The credentials from the environment, a profile or the machine's role, if there are any."""
        return self.session.get_credentials()

    def __call__(self) -> dict[str, object]:
        if self.credentials is None:
            raise StoreError(NO_CREDENTIALS_MESSAGE)
        key_id, secret, token, *_ = self.credentials.get_frozen_credentials()
        expiry = datetime.now(UTC) + CREDENTIALS_LIFETIME
        return {"access_key_id": key_id, "secret_access_key": secret, "token": token, "expires_at": expiry}


def get_object_store_options(url: str) -> dict[str, object]:
    """Return the keyword arguments that `obstore.store.from_url` needs for `url`. They contain no secret."""
    parts = urlsplit(url)
    if parts.scheme in S3_SCHEMES:
        return _get_s3_options(parts.netloc)
    if parts.scheme in AZURE_SCHEMES and "@" not in parts.netloc:  # CONTAINER@ACCOUNT... names the account itself
        if not (account_name := os.environ.get(AZURE_ACCOUNT_VARIABLE)):
            raise StoreError(f"{url} does not name an Azure storage account. Set {AZURE_ACCOUNT_VARIABLE}.")
        return {"account_name": account_name}  # obstore panics in `repr` if the name is only in the environment
    return {}


def _get_s3_options(bucket: str) -> dict[str, object]:
    """Resolve the settings as AWS's own tools do, since obstore reads only the environment and not `~/.aws`."""
    exceptions = import_optional_dependency("botocore.exceptions", "cloud")
    profile = AwsProfile()
    has_endpoint_variable = any(map(os.environ.get, S3_ENDPOINT_VARIABLES))
    try:
        # An endpoint variable is not passed on, because a worker may reach the same server at another address.
        endpoint = None if has_endpoint_variable else _resolve_custom_endpoint(profile.session)
        region = profile.session.get_config_variable("region")
        is_unsigned = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1") or not profile.credentials
        if not is_unsigned:
            profile()  # an expired login raises here, with botocore's explanation
    except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
        raise StoreError(
            f"Cannot load the AWS settings and credentials: {error}. Check AWS_PROFILE and ~/.aws, or log in."
        ) from None
    options: dict[str, object] = {"skip_signature": True} if is_unsigned else {"credential_provider": profile}
    if endpoint:
        options["endpoint"] = endpoint
    if not os.environ.get("AWS_REGION"):
        if not (has_endpoint_variable or endpoint):
            # obstore follows no redirect to the bucket's region, which for a public bucket is seldom the user's.
            with suppress(OSError, ValueError):
                region = arrow_fs.resolve_s3_region(bucket)
        if region:
            options["region"] = region
    return options


def _resolve_custom_endpoint(session: Session) -> str | None:
    """Return the S3 endpoint that botocore would use, or None if that is Amazon's default. No request is sent."""
    configured, default = (
        session.create_client("s3", config=Config(signature_version=UNSIGNED, **options)).meta.endpoint_url
        for options in ({}, {"ignore_configured_endpoint_urls": True})
    )
    return None if configured == default else configured
